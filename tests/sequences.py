"""Tiny speech models and encoder-decoders of transformers, and data for them."""

import csv
import io
import json

import av
import numpy as np
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import locate_teacher
from slimgate.core.tasks.plugin import TeacherOptions
from tests.texts import WORDS

RATE, WINDOW_SECONDS = 16_000, 3
_BART = {
    **{"d_model": 48, "max_position_embeddings": 64, "init_std": 0.15, "decoder_start_token_id": 2},
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 3 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
}
_T5 = {"d_model": 48, "d_kv": 8, "num_heads": 4, "num_layers": 2, "d_ff": 64, "decoder_start_token_id": 1}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6, "initializer_factor": 2.0}
_CTC = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 64}
_CTC |= {"conv_dim": [32] * 3, "conv_kernel": [20, 8, 4], "conv_stride": [20, 8, 2], "initializer_range": 0.15}
_CTC |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
TEXT_MODELS = {
    "t5": ("t5", _T5),
    "flan": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART),
    "marian": ("marian", _BART | {"activation_function": "swish", "scale_embedding": True}),
}
CTC_MODELS = {
    "wav2vec2": _CTC,
    "hubert": _CTC | {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True},
}
KINDS = [*TEXT_MODELS, "whisper", *CTC_MODELS]


def save_model(folder, kind, generation=None, **args):
    """Gives the library's model."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    save = _whisper if kind == "whisper" else _ctc if kind in CTC_MODELS else _text_model
    model = save(folder, kind, args).eval()
    with torch.no_grad():
        for tensor in (x for x in model.parameters() if x.ndim == 1):
            tensor += 0.1 * torch.randn_like(tensor)
    if kind not in CTC_MODELS:
        model.generation_config.update(**{"max_length": 12} | (generation or {}), allow_custom_entries=True)
        model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    return model


def _text_model(folder, kind, args):
    name, settings = TEXT_MODELS[kind]
    tokenizer = _marian_tokenizer(folder) if kind == "marian" else _word_tokenizer()
    tokenizer.save_pretrained(folder)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    tokens |= {"decoder_vocab_size": len(tokenizer)} if kind == "marian" else {}
    config = transformers.AutoConfig.for_model(name, **settings | tokens | args)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if kind == "flan":
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    if kind in ("bart", "marian"):
        model.final_logits_bias.normal_(0, 0.3)
        model.final_logits_bias[0, :5] -= 1  # These are special, and spell nothing.
        model.generation_config.forced_eos_token_id = 2
    return model


def _word_tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    specials = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=32, **specials)


def _marian_tokenizer(folder):
    """Its vocabulary numbers the pieces otherwise than sentencepiece does, as the real ones do."""
    trained = io.BytesIO()
    options = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "model_writer": trained}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences(100)), **options)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    names = [*WORDS[:4], ">>de<<", "ß", *sorted(map(pieces.id_to_piece, range(3, len(pieces))))]
    (folder / "vocab.json").write_text(json.dumps({name: number for number, name in enumerate(names)}))
    for name in ("source.spm", "target.spm"):
        (folder / name).write_bytes(trained.getvalue())
    paths = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return transformers.MarianTokenizer(*paths, model_max_length=60)


def _whisper(folder, kind, args):
    words = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>"]
    words += ["<|startofprev|>", "<|notimestamps|>"]
    pieces = [*"abcdefghijklmnopqrstuvwxyz", *(f"Ġ{word}" for word in WORDS[4:])]
    ids = {name: number for number, name in enumerate(pieces + words)}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=words[1:])
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=WINDOW_SECONDS).save_pretrained(folder)

    positions, end = 50 * WINDOW_SECONDS, ids["<|endoftext|>"]
    tokens = {"vocab_size": len(ids) + positions + 1, "decoder_start_token_id": ids["<|startoftranscript|>"]}
    tokens |= dict.fromkeys(("bos_token_id", "pad_token_id", "eos_token_id"), end)
    sizes = {"num_mel_bins": 16, "max_source_positions": positions, "max_target_positions": 64}
    settings = {key: x for key, x in _BART.items() if key != "max_position_embeddings"} | tokens | sizes | args
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**settings))
    with torch.no_grad():  # Or a timestamp would be the likeliest token nearly everywhere.
        model.proj_out.weight[len(ids) :] *= 0.3
    model.generation_config.update(
        lang_to_id={name: ids[name] for name in ("<|en|>", "<|de|>")},
        task_to_id={name: ids[f"<|{name}|>"] for name in ("translate", "transcribe")},
        forced_decoder_ids=[[1, None], [2, ids["<|transcribe|>"]]],
        no_timestamps_token_id=ids["<|notimestamps|>"],
        suppress_tokens=[0, *(ids[name] for name in words[1:])],
        begin_suppress_tokens=[1, end],
        max_initial_timestamp_index=10,
        is_multilingual=True,
        allow_custom_entries=True,
    )
    return model


def _ctc(folder, kind, args):
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAOIN'"]
    (folder / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(symbols)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(symbols), **CTC_MODELS[kind] | args)
    return transformers.AutoModelForCTC.from_config(config)


def load_teacher(folder, **config):
    source = locate_teacher(ModelConfig(id=str(folder), **config))
    return source.architecture.plugin().load_teacher(source, TeacherOptions(keep_all_classes=False, train="auto"))[0]


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[4:], rng.integers(4, 12))) for _ in range(count)]


def chirps(seconds, seed=0, rate=RATE):
    """Tones that change every fifth of a second, and are the same at any rate."""
    times, rng = np.arange(round(seconds * rate)) / rate, np.random.default_rng(seed)
    pitches = rng.uniform(200, 3000, 5 * int(seconds) + 6)[(5 * times).astype(int)]
    return (0.4 * np.sin(2 * np.pi * pitches * times) * np.sin(5 * np.pi * times) ** 2).astype(np.float32)


_CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus", "m4a": "aac"}


def encoded(samples, form="wav", rate=RATE, layout="mono"):
    """Each channel gets the same samples."""
    with av.open(file := io.BytesIO(), "w", {"m4a": "ipod"}.get(form, form)) as container:
        stream = container.add_stream(_CODECS[form], rate, layout=layout)
        channels = np.repeat(samples, stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(channels, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            container.mux(packet)
    return file.getvalue()


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_data(folder, kind, count=12):
    """With a train and a test split."""
    for seed, split in enumerate(("train", "test")):
        texts = sentences(count, seed)
        if kind in TEXT_MODELS:
            write_table(folder / f"{split}.csv", [("source", "target"), *zip(texts, texts[::-1], strict=True)])
            continue
        names = [f"{number}.wav" for number in range(count)]
        write_table(folder / split / "metadata.csv", [("file_name", "transcription"), *zip(names, texts, strict=True)])
        for number, name in enumerate(names):
            (folder / split / name).write_bytes(encoded(chirps(0.5 + number % 4 / 4, 100 * seed + number)))
    return folder
