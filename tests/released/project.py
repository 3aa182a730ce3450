"""The data and the tiny teachers of the project on which `make.py` runs a release."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

COLOURS = {"blue": (40, 40, 220), "green": (40, 200, 40), "red": (220, 40, 40)}
MOODS = {"bad": ["dull", "poor", "weak"], "good": ["fine", "great", "witty"]}
FILLERS = ["the", "this", "film", "plot", "is", "was", "very"]
WORDS = ["<s>", "<pad>", "</s>", "<unk>", *FILLERS, *MOODS["bad"], *MOODS["good"]]
TAGS = ["O", "B-bad", "B-good"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 16}

# A module of the user's own, with two inputs and with outputs in different units. One output mixes units too.
PRICING = """\
import torch
from torch import nn

from slimgate.core import Task


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(4, 4)
        self.body = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
        self.price, self.size, self.risk = nn.Linear(16, 1), nn.Linear(16, 2), nn.Linear(16, 1)

    def forward(self, numbers, kind):
        state = self.body(torch.cat([numbers, self.kinds(kind)], 1))
        details = torch.cat([50 * self.size(state), self.risk(state).sigmoid()], 1)
        return {"price": 100 * self.price(state)[:, 0], "details": details}


def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Net().eval()


def samples():
    numbers = torch.sin(torch.arange(600.0) ** 2 % 101).reshape(100, 6)
    kind = torch.arange(100) % 4
    with torch.no_grad():
        return numbers, kind, model()(numbers, kind)["price"]


class Pricing(Task):
    metric = "fit"

    def score(self, predictions, targets):
        return 100 * (1 - (predictions["price"] - targets).square().mean() / targets.var()).item()
"""


def write_project():
    """Into the current folder."""
    rng = np.random.default_rng(0)
    sentences = [list(rng.permutation([*rng.choice(FILLERS, 5), rng.choice(WORDS[-6:])])) for _ in range(80)]
    _write_photos(rng)
    _write_embedders(sentences)
    _write_tagger(sentences)
    _write_answerer(sentences)
    _write_language_model(sentences)
    Path("pricing.py").write_text(PRICING)


def _write_photos(rng):
    """The photos are not square, and the processor crops an odd number of pixels off them."""
    for name, colour in COLOURS.items():
        Path("photos", name).mkdir(parents=True)
        for index in range(30):
            pixels = np.clip(rng.normal(colour, 60, (5, 7, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{index}.png")
    processor = transformers.BitImageProcessor(size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32})
    paths = sorted(Path("photos").glob("*/?.png"))
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]
    labels = torch.tensor([list(COLOURS).index(path.parent.name) for path in paths])
    settings = {"image_size": 32, "patch_size": 4, "id2label": dict(enumerate(COLOURS))}
    model = _new_model("vit", transformers.AutoModelForImageClassification, **settings)
    _train(model, pixel_values=pixels, labels=labels).save_pretrained("vit")
    processor.save_pretrained("vit")


def _write_embedders(sentences):
    pairs = zip(sentences, reversed(sentences), strict=True)
    rows = [f"{' '.join(a)},{' '.join(b[:4])},{len({*a} & {*b[:4]}) + 0.5}\n" for a, b in pairs]
    Path("pairs.csv").write_text("sentence1,sentence2,score\n" + "".join(rows))

    prompts = {"prompts": {"query": "this is ", "document": "the "}}
    for folder, pooling, normalizes in (("embedder", "mean_tokens", True), ("prompted", "cls_token", False)):
        _save(_new_text_model("bert", transformers.AutoModel, initializer_range=0.3), folder)
        modules = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalizes else {})
        files = {
            "modules": [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (kind, path) in enumerate(modules.items())
            ],
            "1_Pooling/config": {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": False}
            | {f"pooling_mode_{pooling}": True},
            "sentence_bert_config": {"max_seq_length": 32},
            "config_sentence_transformers": prompts if folder == "prompted" else {},
        }
        Path(folder, "1_Pooling").mkdir()
        for name, content in files.items():
            Path(folder, f"{name}.json").write_text(json.dumps(content))


def _write_tagger(sentences):
    tag_of = {word: f"B-{mood}" for mood, words in MOODS.items() for word in words}
    blocks = ["".join(f"{word}\t{tag_of.get(word, 'O')}\n" for word in words) for words in sentences]
    Path("tags.conll").write_text("\n".join(blocks))
    labels = torch.tensor([[-100, *(TAGS.index(tag_of.get(word, "O")) for word in words)] for words in sentences])
    model = _new_text_model("bert", transformers.AutoModelForTokenClassification, id2label=dict(enumerate(TAGS)))
    _save(_train(model, input_ids=_ids(sentences), labels=labels), "tagger")


def _write_answerer(sentences):
    """The answer is the one word that is no filler."""
    question = ["the", "film", "was"]
    places = [next(place for place, word in enumerate(words) if word not in FILLERS) for words in sentences]
    rows = [
        {"question": " ".join(question), "context": " ".join(words), "answers": {"text": [words[place]]}}
        for words, place in zip(sentences, places, strict=True)
    ]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokens = _tokenizer()([x["question"] for x in rows], [x["context"] for x in rows], return_token_type_ids=True)
    inputs = {name: torch.tensor(values) for name, values in tokens.items()}
    positions = torch.tensor(places) + 1 + len(question)
    model = _new_text_model("bert", transformers.AutoModelForQuestionAnswering)
    _save(_train(model, **inputs, start_positions=positions, end_positions=positions), "answerer")


def _write_language_model(sentences):
    stories = [["the", "film", "was", "very", max(words, key=WORDS.index)] for words in sentences]
    Path("stories.txt").write_text("".join(" ".join(words) + "\n" for words in stories * 3))
    model = _new_text_model("llama", transformers.AutoModelForCausalLM, num_key_value_heads=2, tie_word_embeddings=True)
    _save(_train(model, input_ids=_ids(stories), labels=_ids(stories)), "llama")


def _tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B:1", [("<s>", 0)])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=32, **special)


def _ids(sentences):
    return torch.tensor(_tokenizer()([" ".join(words) for words in sentences])["input_ids"])


def _new_model(kind, factory, **settings):
    torch.manual_seed(0)
    return factory.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **settings))


def _new_text_model(kind, factory, **settings):
    tokens = {"vocab_size": len(WORDS), "max_position_embeddings": 32, "bos_token_id": 0, "pad_token_id": 1}
    return _new_model(kind, factory, **tokens, **settings)


def _train(model, **batch):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model


def _save(model, folder):
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
