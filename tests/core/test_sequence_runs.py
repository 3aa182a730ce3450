"""The shortcuts, the scores and the whole job of the models that write text."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import sacrebleu
import torch
from whisper_normalizer.english import EnglishTextNormalizer

from slimgate.core import compress
from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import QuantizeConfig, Target, Workload
from slimgate.core.feeding.feed import Feed
from slimgate.core.measure.benchmark import benchmark
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.timer import timed_requests
from slimgate.core.precision.rebuilt_survey import survey_rebuilt
from slimgate.core.precision.shipping import ship
from slimgate.core.reports.contest import hold_contest
from slimgate.core.reports.verdict import missed_targets
from slimgate.core.run.prediction import open_for_requests
from slimgate.core.run.recheck import benchmark_stored, evaluate_stored
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.onnx_runtime import OnnxRuntime, open_graphs
from slimgate.core.runtimes.quantize import PrecisionPlan
from slimgate.core.runtimes.rebuilt.parts import formats_of_rebuilt
from slimgate.core.serving.graphs import Decoding
from slimgate.core.serving.sequences import open_sequence_model
from slimgate.core.structure.form import FileShortcuts
from tests.families import cut
from tests.sequences import chirps, encoded, load_teacher, save_model, sentences, write_data, write_table
from tests.support import profile_by_macs, replace_stage
from tests.tasks import GATED, open_run


class Subject:
    def __init__(self, kind, folder, **settings):
        self.library = save_model(folder / "model", kind)
        self.teacher, _, self.data, self.reporting = open_run(
            folder / "model", write_data(folder / "data", kind), **settings
        )
        self.feed = Feed(self.data, self.teacher)

    def ship(self, name="fp32", encoder=None, **shortcuts):
        plan = PrecisionPlan(name=name, encoder=encoder, shortcuts=FileShortcuts(**shortcuts))
        return ship(self.teacher, plan, self.feed, QuantizeConfig(samples=8))

    def score(self, shipped):
        return evaluate(self.teacher, shipped, self.reporting, "cpu")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Subject("whisper", tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return Subject("flan", tmp_path_factory.mktemp("t5"))


def first_logits(shipped, frames, whole_head=False):
    features = torch.randn(frames, 16, generator=torch.Generator().manual_seed(0)).numpy()
    decoding = Decoding.of(open_graphs(shipped.onnx, 1), features)
    return decoding.afresh(whole_head).read(np.array([[3]]))[0, 0], decoding


def test_the_stored_silence_brings_a_short_window_near_to_the_teacher_and_a_full_one_is_exact(whisper):
    shipped, plain = whisper.ship(window=True), export_onnx(whisper.teacher)
    np.testing.assert_allclose(first_logits(shipped, 300)[0], first_logits(plain, 300)[0], atol=1e-4)

    without_silence = export_onnx(whisper.teacher)
    graph = (encoder := without_silence.onnx.beside["encoder"]).graph()
    graph.metadata_props.extend(shipped.onnx.beside["encoder"].graph().metadata_props)
    encoder.path.write_bytes(graph.SerializeToString())
    assert 0 < whisper.score(shipped).kl < whisper.score(without_silence).kl / 4


def test_merged_frames_are_fewer_and_count_for_all_that_they_stand_for(whisper):
    _, decoding = first_logits(whisper.ship(kept_frames=0.5), 300)
    sizes = np.exp(decoding._cross["cross.0.bias"])[0, :, 0]
    assert 75 <= sizes.shape[1] <= 77
    np.testing.assert_allclose(sizes.sum(1), 150, rtol=1e-5)


def test_a_shortlist_has_exact_logits_for_its_tokens_and_rules_out_none(whisper):
    shipped, (expected, _) = whisper.ship(shortlist=20), first_logits(export_onnx(whisper.teacher), 300)
    logits, _ = first_logits(shipped, 300)
    assert 20 <= np.isclose(logits, expected, atol=1e-4).sum() < 25
    assert (logits.argmax(), np.isfinite(logits).all()) == (expected.argmax(), True)
    np.testing.assert_allclose(first_logits(shipped, 300, whole_head=True)[0], expected, atol=1e-4)


def test_a_language_that_the_data_lacks_gets_the_whole_head(whisper):
    models = [
        open_sequence_model(
            x.spec.portable_preprocessing() | {"languages": ["en"]}, x.spec.preprocessing.files, open_graphs(x.onnx, 1)
        )
        for x in (whisper.ship(shortlist=4), export_onnx(whisper.teacher))
    ]
    for language, is_exact in (("de", True), ("en", False)):
        ours, theirs = (model.write(chirps(1), language=language) for model in models)
        assert np.allclose(ours.logits_along(theirs.tokens), theirs.logits_along(theirs.tokens), atol=1e-3) == is_exact


def test_each_graph_has_its_own_precision(t5, tmp_path):
    (shipped := t5.ship("w8", "int8")).save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["graphs"] == {"encoder": "int8", "model": "w8"}
    kinds = {name: {node.op_type for node in file.graph().graph.node} for name, file in shipped.onnx.by_graph.items()}
    assert "MatMulIntegerToFloat" in kinds["encoder"] - kinds["model"]
    assert "MatMulNBits" in kinds["model"] - kinds["encoder"]
    assert 0 < t5.score(shipped).kl < t5.score(t5.ship("w4", "int8")).kl
    assert 0 < t5.score(t5.ship("int8")).kl < t5.score(export_onnx(cut(t5.teacher, np.random.default_rng(0)))).kl


def test_the_shortlist_goes_to_the_precision_that_is_fastest_with_it(t5):
    speeds = {"int8": (1.7, 2.3), "w8": (1.3, 1.5), "w4": (2.0, 1.9)}  # Without a shortlist, and with one.
    scores = SimpleNamespace(expected_drop=0, likely_drop=0, has_more_endless=False)

    def speedup(plan):
        return speeds[plan.name][bool(plan.shortcuts.shortlist)]

    def measure(plan):
        return SimpleNamespace(precision=plan, speedup=speedup(plan), scores=scores)

    bench = SimpleNamespace(
        draft_speedup=speedup, measure=lambda _, plan: measure(plan), measure_precision=lambda plan: [measure(plan)]
    )
    found = survey_rebuilt(t5.teacher, bench, PrecisionPlan(name="fp32"), "auto", ["shortlist"])
    assert [x.speedup for x in found] == [1.7, 1.3, 2.0, 2.3, 2.3]

    plan = PrecisionPlan(name="w4", shortcuts=FileShortcuts(shortlist=16))
    bits = {name: form.bits for name, form in formats_of_rebuilt(t5.teacher.model, plan).items()}
    assert (bits.pop("head"), set(bits.values())) == (8, {4})


def test_a_timed_request_has_the_datas_length_and_all_of_its_steps(t5):
    shipped, requests = export_onnx(t5.teacher), timed_requests(t5.teacher.spec, Workload())
    lengths = {len(x.texts[0].split()) + 1 for x in t5.data.holdout.samples}
    assert {len(request["source"]) for request in requests} <= lengths
    runner, calls = OnnxRuntime().runner(shipped, Workload(), requests[0] | {"steps": np.array(9)}), []
    run = runner.session.run
    runner.session.run = lambda *given: calls.append(1) or run(*given)
    runner.run()
    assert len(calls) == 9


def test_a_timed_recording_of_several_windows_takes_its_steps_in_each(whisper):
    request = {"source": chirps(7), "steps": np.array(4)}
    runner, calls = OnnxRuntime().runner(export_onnx(whisper.teacher), Workload(), request), []
    run = runner.session.run
    runner.session.run = lambda *given: calls.append(1) or run(*given)
    runner.run()
    assert len(calls) == 1 + 3 * 4  # The first finds the language.


@pytest.mark.parametrize(
    ("text", "reference", "wer"), [("今天天气很冷", "今天天气很好", 100 / 6), ("कल आओ", "काल आओ", 50)]
)
def test_the_references_script_decides_what_a_word_is(whisper, text, reference, wer):
    assert whisper.teacher.spec.task.measure_texts([text], [reference])[1].points() == pytest.approx(wer)


def test_a_recording_that_ctc_would_refuse_stops_the_run_first(tmp_path):
    save_model(tmp_path / "model", "wav2vec2")
    (write_data(tmp_path / "data", "wav2vec2") / "test/3.wav").write_bytes(encoded(chirps(121)))
    settings = {"data.max_damaged": 0.5, "data.label_column": "transcription"}
    with pytest.raises(InputError, match=r"at most 120 s, and 1 of .* such as test/3\.wav"):
        compress(tmp_path / "model", tmp_path / "data", speedup=2, settings=settings)


def test_the_scores_are_those_of_jiwer_and_sacrebleu(whisper, t5):
    references = ["Mr. Gray paid twenty five dollars for the colour film", *sentences(9)]
    texts = ["MISTER GRAY PAID $25 FOR A COLOR FILM", *(text[:-6] + " the plot" for text in references[1:])]
    rules = whisper.teacher.spec.preprocessing.model_copy(update={"languages": ["en"]})
    accuracy, wer = whisper.teacher.spec.model_copy(update={"preprocessing": rules}).task.measure_texts(
        texts, references
    )
    normalise = EnglishTextNormalizer()
    assert wer.points() == pytest.approx(100 * jiwer.wer([*map(normalise, references)], [*map(normalise, texts)]))
    assert (accuracy.points(), wer.items[0, 0]) == (pytest.approx(100 - wer.points()), 1)
    bleu, chrf = t5.teacher.spec.task.measure_texts(texts, references)
    assert bleu.points() == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score)
    assert chrf.points() == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score)


def test_a_student_that_never_ends_misses_any_target_and_loses_the_contest(tmp_path):
    # The teacher ends because it may not repeat a token.
    ending = {"model.generation": {"max_length": 40, "no_repeat_ngram_size": 1, "decoder_start_token_id": 0}}
    subject, full = Subject("bart", tmp_path, **ending), PrecisionPlan(name="fp32")
    teacher, model = subject.teacher, subject.teacher.working_copy(torch.device("cpu"))
    model.head.bias.data[2] = -1e3
    endless, rules = export_onnx(teacher.with_model(model)), teacher.spec.preprocessing
    rules = rules.model_copy(update={"generation": rules.generation.model_copy(update={"no_repeat_ngram_size": 0})})
    endless = replace(endless, spec=endless.spec.model_copy(update={"preprocessing": rules}))
    unjudged = subject.reporting.model_copy(
        update={"samples": [x._replace(truth=()) for x in subject.reporting.samples], "digest": ""}
    )
    scores = evaluate(teacher, endless, unjudged, "cpu")
    assert (scores.student.metric, scores.teacher.score) == ("BLEU against the teacher", pytest.approx(100))
    assert scores.teacher.endless < scores.student.endless == 12
    (miss,) = missed_targets(Target(speedup=1), endless, full, benchmark(teacher, endless, full, Workload(), 3), scores)
    assert miss.startswith("12 outputs loop or never end")
    contest = hold_contest(endless, export_onnx(teacher), teacher, unjudged, Workload(), 3)
    assert contest.gain == pytest.approx(scores.drop)


def test_the_references_show_which_prefix_the_data_is_for(tmp_path):
    jobs = {"one": {"prefix": "dull plot ", "num_beams": 2}, "two": {"prefix": "witty film was ", "max_length": 9}}
    save_model(tmp_path / "model", "flan", task_specific_params=jobs)
    export_onnx(load_teacher(tmp_path / "model", generation={"prefix": "witty film was "})).save(tmp_path / "out")
    texts = sentences(40)
    references = [answer["text"] for answer in open_for_requests(tmp_path / "out").predict(texts)]
    data = write_table(tmp_path / "pairs.csv", [("source", "target"), *zip(texts, references, strict=True)])
    rules = open_run(tmp_path / "model", data)[0].spec.preprocessing
    assert (rules.prefix, rules.generation.max_new_tokens, rules.generation.num_beams) == ("witty film was ", 8, 1)

    (plain := tmp_path / "texts.txt").write_text("\n".join(texts))
    with pytest.raises(InputError, match=r"Set model\.generation\.prefix to one of 'dull plot '"):
        open_run(tmp_path / "model", plain)
    plain.write_text("\n".join(f"dull plot {text}" for text in texts))
    assert open_run(tmp_path / "model", plain)[0].spec.preprocessing.generation.num_beams == 2
    plain.write_text("\n".join([*(f"dull plot {text}" for text in texts[:20]), *texts[20:]]))
    assert open_run(tmp_path / "model", plain)[0].spec.preprocessing.prefix == ""


@pytest.mark.parametrize(
    "setting", [{"workload.batch_size": 2}, {"workload.runtime": "pytorch"}, {"qat.steps": 2, "precision": "int8"}]
)
def test_a_workload_that_would_not_be_served_is_refused_first(setting, tmp_path):
    save_model(tmp_path, "t5")
    with pytest.raises(InputError, match=f"{next(iter(setting))} cannot be set"):
        open_run(tmp_path, tmp_path / "no data", **setting)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["whisper", "t5", "wav2vec2"])
def test_a_whole_job_prunes_and_its_bundle_scores_what_the_report_says(kind, tmp_path, monkeypatch):
    # So small a model has no time to save, so the cost model is told that only arithmetic counts.
    replace_stage(monkeypatch, "profile_latency", profile_by_macs)
    save_model(tmp_path / "model", kind)
    data, out = write_data(tmp_path / "data", kind), tmp_path / "out"
    settings = {key: x for key, x in GATED.items() if not key.startswith(("probes", "profile", "exporter"))}
    settings |= {"probes.enabled": False, "form.kinds": ["rank"], "finetune.batch_size": 4, "search.batch_size": 2}
    # A few steps gain so little that bf16's rounding, or a single held-out sample, could hide it.
    settings |= {"finetune.mixed_precision": "off", "data.holdout": 0.3}
    result = compress(tmp_path / "model", data, speedup=1.6, precision="fp32", out=out, settings=settings)
    report = result.report
    assert list(result.further_graphs.values()) == [file.read_bytes() for file in out.glob("model.*.onnx")]
    assert report.student.macs < 0.7 * report.teacher.macs
    assert report.stages["fine-tune"]["kl"] < report.stages["cut"]["kl"]
    assert f"<th>{'chrF' if kind == 't5' else 'WER'}" in (page := (out / "report.html").read_text())
    assert "whole requests were timed" in page.lower()
    assert evaluate_stored(out, {"data.path": str(data)}).score == pytest.approx(report.student.score)
    assert benchmark_stored(out, {"benchmark.pairs": 3}).student.size_bytes == report.student.size_bytes
