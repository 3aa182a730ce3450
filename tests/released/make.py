"""Writes this folder's fixtures. It must run on the released code: see docs/compatibility.md."""

import contextlib
import io
import json
import os
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import transformers
import yaml
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from slimgate.pipelines.cli.main import main
from slimgate.pipelines.workspace import Workspace
from tests.released.archive import BUNDLES, pack
from tests.released.expected import inputs_for

COLOURS = {"blue": (40, 40, 220), "green": (40, 200, 40), "red": (220, 40, 40)}
MOODS = {"bad": ["dull", "poor", "weak"], "good": ["fine", "great", "witty"]}
PHRASE = [["the", "this"], ["film", "plot"], ["is", "was"], ["very"]]
WORDS = ["<s>", "<pad>", "</s>", "<unk>", *(word for words in (*PHRASE, *MOODS.values()) for word in words)]

# A fixed ratio and a target that any machine meets, so that no decision rests on a timing.
COMMON = {
    "target": {"latency_ms": 1000},
    "precision": "fp32",
    "plain": {"ratio": 0.25},
    "pruning": {"multiple": 2},
    "refit": {"rounds": 1, "samples": 32},
    "finetune": {"steps": 10, "checkpoint_every": 5},
    "benchmark": {"pairs": 6},
    "promotion": {"max_drop": 100},
}
TEXT = COMMON | {"workload": {"sequence_length": 8}}
IMAGES = COMMON | {
    "model": {"id": "resnet10t", "pretrained": False, "args": {"channels": [8, 8, 8, 8], "stem_width": 8}},
    "data": {"path": "colours", "holdout": 0.4},
    "workload": {"image_size": 32, "batch_size": 16},
    "train_teacher": {"steps": 80, "batch_size": 16, "learning_rate": 0.01, "checkpoint_every": 70},
    "tracking": {"model_name": "colours"},
}
# In the order of their runs. The first five are versions 1 to 5 of the model `colours`.
RECIPES = {
    "poor": IMAGES | {"plain": {"ratio": 0.75}, "refit": {"rounds": 0}, "finetune": {"steps": 0}},
    "colours": IMAGES,
    "slower": IMAGES | {"finetune": COMMON["finetune"] | {"learning_rate": 1e-5}, "promotion": {"mode": "off"}},
    "options": IMAGES
    | {
        "sparsity": {"zeros": 0.1, "scores": "scores.safetensors"},
        "throughput": {"max_batch_size": 2},
        "promotion": {"max_drop": 100, "mode": "manual"},
    },
    "gated": IMAGES
    | {
        "target": {"max_drop": 50},
        "plain": {},
        "profile": {"plans": 4, "pairs": 6},
        "importance": {"samples": 16},
        "probes": {"pairs": 6, "attempts": 2, "every": 5},
        "search": {"steps": 10},
        "promotion": {"mode": "off"},
    },
    "reviews": TEXT | {"model": {"id": "bert"}, "data": {"path": "reviews.csv"}, "tracking": {"model_name": "reviews"}},
    "prose": TEXT | {"model": {"id": "llama"}, "data": {"path": "prose.txt"}, "tracking": {"model_name": "prose"}},
}


def write_data():
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        Path("colours", name).mkdir(parents=True)
        for index in range(60):
            pixels = np.clip(rng.normal(colour, 60, (6, 6, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"colours/{name}/{index}.png")
    fillers = [word for words in PHRASE for word in words]
    moods = rng.choice(list(MOODS), 200)
    rows = [f"{' '.join(rng.permutation([*rng.choice(fillers, 4), rng.choice(MOODS[x])]))},{x}\n" for x in moods]
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    lines = [" ".join(rng.choice(words) for words in (*PHRASE, MOODS[x])) + "\n" for x in moods]
    Path("prose.txt").write_text("".join(lines))


def write_teacher(kind, factory, texts, labels=None, **settings):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B:1", [("<s>", 0)])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=16, **special)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 16}
    tokens = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "bos_token_id": 0, "pad_token_id": 1}
    torch.manual_seed(0)
    model = factory.from_config(transformers.AutoConfig.for_model(kind, **sizes, **tokens, **settings))
    ids, optimizer = torch.tensor(tokenizer(texts)["input_ids"]), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model(ids, labels=ids if labels is None else torch.tensor(labels)).loss.backward()
        optimizer.step()
    model.save_pretrained(kind)
    tokenizer.save_pretrained(kind)


def write_teachers():
    texts, moods = zip(*(row.split(",") for row in Path("reviews.csv").read_text().splitlines()[1:]), strict=True)
    classifier, labels = transformers.AutoModelForSequenceClassification, [list(MOODS).index(x) for x in moods]
    write_teacher("bert", classifier, list(texts), labels, id2label=dict(enumerate(MOODS)))
    weights = timm.create_model(IMAGES["model"]["id"], **IMAGES["model"]["args"]).state_dict()
    save_file({name: x.abs() for name, x in weights.items() if x.ndim == 4}, "scores.safetensors")
    lines = Path("prose.txt").read_text().splitlines()
    write_teacher("llama", transformers.AutoModelForCausalLM, lines, num_key_value_heads=2, tie_word_embeddings=True)


def keep_bundle(name):
    folder = shutil.copytree(f"out/{name}", BUNDLES / name, ignore=shutil.ignore_patterns(".*"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    with contextlib.redirect_stdout(io.StringIO()) as scores:
        assert main(["evaluate", str(folder), "--data", RECIPES[name]["data"]["path"], "--json"]) == 0
    expected = {
        "logits": session.run(["logits"], inputs_for(session))[0].tolist(),
        "tensors": [[x.name, x.type, x.shape] for x in (*session.get_inputs(), *session.get_outputs())],
        "scores": json.loads(scores.getvalue()),
    }
    (BUNDLES / f"{name}.json").write_text(json.dumps(expected) + "\n")


def keep_checkpoints():
    """As those of a killed run stay."""
    workspace = Workspace.at(".slimgate")
    workspace.activate()
    workspace.open_zenml()
    from slimgate.steps import publishing

    publishing.remove_checkpoints = lambda: None


def make(project):
    # The registry's history records both.
    os.environ["MLFLOW_TRACKING_USERNAME"], socket.gethostname = "someone", lambda: "somewhere"
    write_data()
    write_teachers()
    keep_checkpoints()
    for name, recipe in RECIPES.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(recipe))
        assert main(["run", f"{name}.yaml", "--out", f"out/{name}"]) in ((0, 3) if name == "gated" else (0,))
        if name == "colours":
            assert main(["rollback", "colours", "--reason", "Wrong on teal"]) == 0
    shutil.rmtree(BUNDLES, ignore_errors=True)
    for name in ("colours", "reviews", "prose"):
        keep_bundle(name)
    shutil.rmtree("out")
    pack(project)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make(Path.cwd())
