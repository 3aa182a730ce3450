"""Speech models and encoder-decoders as they are served, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from slimgate.core import load
from slimgate.core.base.errors import InputError
from slimgate.core.pruning.checks import check_supported
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.runtimes.export import check_parity, export_onnx
from slimgate.core.serving import audio
from slimgate.core.serving.requests import BadRequest
from slimgate.core.structure.form import Form
from tests.families import cut
from tests.sequences import CTC_MODELS, KINDS, RATE, TEXT_MODELS, chirps, encoded, load_teacher, save_model, sentences

SEARCHES = [
    {},
    {"num_beams": 3},
    {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "min_length": 5},
    {"num_beams": 2, "early_stopping": "never", "renormalize_logits": True, "bad_words_ids": [[5], [2]]},
    {"num_beams": 3, "repetition_penalty": 1.5, "length_penalty": 0.0, "forced_bos_token_id": 7},
    {"repetition_penalty": 3.0, "max_new_tokens": 20, "min_new_tokens": 2, "suppress_tokens": [6]},
]


def serve(folder, **config):
    export_onnx(load_teacher(folder, **config)).save(folder / "out")
    return open_for_requests(folder / "out")


@pytest.mark.slow
@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_each_search_writes_what_generate_does(kind, tmp_path):
    library, texts = save_model(tmp_path, kind), sentences(5, seed=3)
    tokenizer, written = transformers.AutoTokenizer.from_pretrained(tmp_path), set()
    texts += [">>de<< the  film ß x ", "ﬁne ﬁlm"] if kind == "marian" else []
    for settings in SEARCHES:
        answers = serve(tmp_path, generation=settings).predict(texts)
        made = [library.generate(**tokenizer(text, return_tensors="pt"), **settings)[0] for text in texts]
        assert [x["text"] for x in answers] == [tokenizer.decode(x, skip_special_tokens=True).strip() for x in made]
        written |= {x["text"] for x in answers}
    assert len(written) > len(SEARCHES)


@pytest.mark.parametrize("kind", CTC_MODELS)
def test_ctc_spells_what_its_tokenizer_does(kind, tmp_path):
    library, content = save_model(tmp_path, kind), encoded(chirps(1.3))
    extractor, tokenizer = (
        x.from_pretrained(tmp_path) for x in (transformers.AutoFeatureExtractor, transformers.AutoTokenizer)
    )
    values = extractor(audio.decode(content, RATE, 9), sampling_rate=RATE, return_tensors="pt").input_values
    expected = tokenizer.decode(library(values).logits[0].argmax(1), clean_up_tokenization_spaces=False)
    served = serve(tmp_path)
    assert len(expected) > 10
    assert served.predict([content]) == [{"text": expected, "finish_reason": "stop", "duration": 1.3}]
    assert served.predict([encoded(chirps(0.002))])[0]["duration"] == 0.002
    with pytest.raises(BadRequest, match="gives no timestamps"):
        served.predict([{"audio": content, "timestamps": True}])
    with pytest.raises(BadRequest, match="lasts over 120 s"):
        served.predict([encoded(np.zeros(122 * RATE, np.float32))])


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    library = save_model(folder := tmp_path_factory.mktemp("whisper"), "whisper")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def features(content):
        samples = audio.decode(content, RATE, 99)
        whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
        return extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features

    def spell(tokens):
        return tokenizer.decode(tokens[tokens < tokenizer.eos_token_id])

    return folder, library, features, spell


@pytest.mark.parametrize("settings", [{}, {"language": "german", "task": "translate"}, {"num_beams": 3}])
def test_whisper_writes_what_generate_does_on_speech_and_on_silence(whisper, settings):
    folder, library, features, spell = whisper
    contents = [encoded(chirps(1.1)), encoded(chirps(3, seed=1)), encoded(np.zeros(RATE, np.float32))]
    answers = serve(folder, generation=settings).predict(contents)
    for answer, content in zip(answers, contents, strict=True):
        tokens = library.generate(features(content), force_unique_generate_call=True, **settings)[0]
        assert answer["text"] == spell(tokens).strip() != ""
        assert library.generation_config.lang_to_id[f"<|{answer['language']}|>"] == tokens[1]


def test_a_request_that_names_a_language_gets_the_task_that_generate_adds(tmp_path):
    library = save_model(tmp_path, "whisper", {"forced_decoder_ids": None})
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path)
    features = extractor(chirps(1), sampling_rate=RATE, return_tensors="pt").input_features
    expected = library.generate(features, language="de", force_unique_generate_call=True)[0].tolist()
    assert serve(tmp_path)._model.write(chirps(1), language="de").tokens[:6] == expected[:6]


def test_a_long_recording_has_the_segments_of_generate(whisper):
    folder, library, features, spell = whisper
    served, counts = serve(folder), []
    for seed in range(3):
        content = encoded(chirps(7.3, seed))
        made = library.generate(features(content), language="en", return_timestamps=True, return_segments=True)
        segments = [
            (round(float(x["start"]), 2), round(float(x["end"]), 2), spell(x["tokens"])) for x in made["segments"][0]
        ]
        (answer,) = served.predict([{"audio": content, "language": "en", "timestamps": True}])
        assert [(x["start"], x["end"], x["text"]) for x in answer["segments"]] == segments
        assert served.predict([content], {"language": "en"})[0]["text"] == "".join(x[2] for x in segments).strip()
        counts.append(len(segments))
    assert max(counts) > 3
    with pytest.raises(BadRequest, match="knows de, en"):
        served.predict([{"audio": content, "language": "xx"}])


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_and_factored_model_is_exported_and_stored(kind, tmp_path):
    save_model(tmp_path, kind)
    teacher = check_supported(load_teacher(tmp_path))
    assert {site.kind for site in teacher.structure.sites} >= {"heads", "mlp", "block"}
    factored = teacher.formed(Form(ranks={"encoder.layers.0.branch.value": 16, "encoder.layers.1.branch.last": 16}))
    for parameter in factored.model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    exported = export_onnx(cut(factored, np.random.default_rng(1)))
    check_parity(exported, inputs := teacher.example(3, ragged=True))
    exported.save(tmp_path / "out")
    torch.testing.assert_close(load(tmp_path / "out")(*inputs), exported.model(*inputs))
    assert exported.onnx.size < export_onnx(teacher).onnx.size


def test_a_changed_encoder_is_refused(tmp_path):
    save_model(tmp_path, "t5")
    serve(tmp_path)
    with (tmp_path / "out/model.encoder.onnx").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(InputError, match=r"model\.encoder\.onnx is missing, or is not the file"):
        open_for_requests(tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("t5", {"beams": 2}, "model.generation.beams is unknown"),
        ("t5", {"num_beams": 0}, "model.generation.num_beams"),
        ("t5", {"do_sample": True}, "do_sample=True"),
        ("t5", {"bad_words_ids": [[5, 6]]}, "several tokens"),
        ("whisper", {"language": "klingon"}, "knows de, en"),
        ("wav2vec2", {"num_beams": 2}, "no effect"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(kind, settings, cause, tmp_path):
    save_model(tmp_path, kind)
    with pytest.raises(InputError, match=cause):
        load_teacher(tmp_path, generation=settings)


def test_a_text_that_was_cut_or_did_not_end_says_so(tmp_path):
    save_model(tmp_path, "t5")
    short, long = serve(tmp_path, generation={"min_length": 12}).predict(["a film", "a film " * 40])
    assert (short["finish_reason"], "truncated" in short, long["truncated"]) == ("length", False, True)
