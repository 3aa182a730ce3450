"""A language model beside ONNX Runtime's own quantizer, and one of billions of weights through every stage."""

import json
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.common import RUNS, SMOLLM, Setting
from benchmarks.page import Cells, Lines, percent
from benchmarks.whole_runs import SLIMGATE, new_folder, run_slimgate
from slimgate.core.measure.evaluation import evaluate, open_predictor
from slimgate.core.measure.timer import time_against
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.onnx_file import OnnxFile
from slimgate.core.runtimes.export import export_baseline, export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan

TITLE, _PAIRS = "A language model in few bits", 60
_BILLION = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 14, "num_attention_heads": 16}
_BILLION |= {"num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
_FOUR_BILLION = _BILLION | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
_FOUR_BILLION |= {"num_attention_heads": 32}
LARGE_MODELS = {"one": _BILLION, "four": _FOUR_BILLION}


def whole_run(name: str, data: Path) -> Lines:
    run, folder = RUNS[name], new_folder(name)
    _, seconds, peak_bytes, report = run_slimgate(folder, run.keys(data))
    teacher, student = report["teacher"], report["student"]
    line = {"run": run.title, "precision": report["precision"], "perplexity": f"{student['perplexity']:.2f}"}
    line |= {"KL": f"{report['kl']:.3f}", "file": f"{student['size_bytes'] / 1e6:.0f} MB"}
    line |= {phase: f"{teacher[f'{phase}_ms'] / student[f'{phase}_ms']:.2f}×" for phase in ("decode", "prefill")}
    line |= {"time": f"{seconds / 60:.1f} min", "memory": f"{peak_bytes / 1e9:.1f} GB"}
    line["recall"] = f"{percent(student['recall'])} of {percent(teacher['recall'])}"
    yield TITLE, line | guess_last_words(Bundle.open(folder / "out"), data)


def run_rival(bits: int, data: Path) -> Lines:
    """On the graph that slimgate writes, so that only the rounding differs. With 32 bits, that is the teacher."""
    setting = Setting(data, "smollm-decode-2x")
    teacher, workload = setting.teacher, setting.recipe.workload
    tuning = PrecisionPlan.full(workload, teacher).tuning
    shipped = baseline = export_baseline(teacher, tuning=tuning)
    if bits < 32:
        untied = teacher.working_copy(torch.device("cpu"))  # It would leave a tied head in fp32.
        untied.head.weight = torch.nn.Parameter(untied.head.weight.clone())
        graph = export_onnx(teacher.with_model(untied), tuning).onnx.joined().graph()
        (quantizer := MatMulNBitsQuantizer(graph, bits=bits, block_size=32, accuracy_level=4)).process()
        shipped = replace(baseline, onnx=OnnxFile.of(quantizer.model.model))
    scores = evaluate(teacher, shipped, setting.reporting, "cpu")
    line = {"run": f"MatMulNBitsQuantizer, {bits} bits" if bits < 32 else "the teacher"}
    line |= {"perplexity": f"{scores.student.perplexity:.2f}", "KL": f"{scores.kl:.3f}"}
    line["file"] = f"{shipped.onnx.size / 1e6:.0f} MB"
    for phase in ("decode", "prefill"):
        timing = time_against(baseline, shipped, workload.model_copy(update={"phase": phase}), _PAIRS)
        line[phase] = f"{timing.speedup:.2f}×"
    yield TITLE, line | guess_last_words(shipped, data)


def guess_last_words(shipped: Bundle, data: Path) -> Cells:
    """A word is guessed if each of its tokens is the likeliest."""
    predict = open_predictor(shipped, "llama.cpp" if shipped.gguf else "onnxruntime", "cpu")
    tokenization, hits = shipped.spec.preprocessing, []
    tokenizer = tokenization.open_tokenizer(truncate=False)
    for line in (data / "lambada/test.jsonl").read_text(encoding="utf-8").splitlines():
        context, _, word = json.loads(line)["text"].rpartition(" ")
        wanted = tokenizer.encode(f" {word}", add_special_tokens=False).ids
        rows = predict(tokenization.pad([tokenizer.encode(context).ids + wanted]))
        hits.append(rows[-len(wanted) :].argmax(1).tolist() == wanted)
    return {"lambada": percent(np.mean(hits))}


def run_billions(size: str, data: Path) -> Lines:
    """Weights set the memory, so texts are few and short."""
    folder, shape = new_folder("billions"), transformers.Qwen3Config(**LARGE_MODELS[size])
    with ProcessPoolExecutor(1) as apart:  # Or this process would keep memory that the run needs.
        weights = apart.submit(_save_random_model, shape, folder / "model").result()
    (folder / "text.txt").write_text((data / "wikitext2/train.txt").read_text(encoding="utf-8")[:12_000], "utf-8")
    keys = {"model.id": "model", "data.path": "text.txt", "target.speedup": 1.2, "tracking.model_name": "billions"}
    keys |= {"workload.runtime": "llama.cpp", "workload.phase": "decode", "workload.sequence_length": 16}
    keys |= {"data.report_windows": 8, "data.only_similar_text": True, "benchmark.pairs": 6, "precision": "w8"}
    status, _, peak_bytes, report = run_slimgate(folder, keys)

    command = [SLIMGATE, "predict", "models:/billions/1", "The bridge", "--with", "max_new_tokens=8", "--json"]
    (answer,) = json.loads(subprocess.check_output(command, cwd=folder))
    line = {"weights": f"{weights / 1e9:.2f} billion", "exit status": status, "precision": report["precision"]}
    line["KL"] = f"{report['kl']:.4f}"
    shutil.rmtree(folder)
    yield "Large language models", line | {"memory": f"{peak_bytes / 1e9:.1f} GB", "served": answer["finish_reason"]}


def _save_random_model(shape: transformers.Qwen3Config, folder: Path) -> int:
    model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="500MB")
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return model.num_parameters()
