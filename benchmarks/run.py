"""Run rows of the benchmarks on the data of docs/developing.md, and put their figures in docs/results.md."""

import argparse
import multiprocessing
import signal
import time
import warnings
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from benchmarks import (
    ablation,
    feed,
    frontier,
    half_precision,
    language,
    latency_checks,
    llama_quantize,
    load,
    magnitude,
    nncf_rival,
    oversized,
    peer,
    photos,
    request_limits,
    serving,
    shared_machine,
    shortcuts,
    sizes,
    tasks,
    toolbox,
    weeks,
    whole_runs,
    writing,
    zoo,
)
from benchmarks.common import CONTESTED, LANGUAGE_RUNS, PHOTO_RUNS, RUNS, TASK_RUNS, TRANSFORMER_RUNS, WRITING_RUNS
from benchmarks.results import record

_RIVALLED = ("embedder-4x", "reranker-4x", "answerer-4x", "tagger-4x")
# Each takes the data folder, and gives `Lines`. What stands before a slash names a group.
ROWS = {
    **{
        name: partial(whole_runs.whole_run, name)
        for name in RUNS
        if name not in TASK_RUNS | LANGUAGE_RUNS | WRITING_RUNS | PHOTO_RUNS
    },
    **{name: partial(language.whole_run, name) for name in LANGUAGE_RUNS},
    **{f"nbits/{bits}": partial(language.run_rival, bits) for bits in (32, 8, 4)},
    "llama-cpp/q4_0": llama_quantize.beside_llama_quantize,
    "llama-cpp/4x": partial(llama_quantize.whole_run, 4),
    **{f"billions/{size}": partial(language.run_billions, size) for size in language.LARGE_MODELS},
    **{name: partial(tasks.whole_run, name) for name in TASK_RUNS},
    **{f"rivals/{name}": partial(tasks.run_rivals, name) for name in _RIVALLED},
    **{name: partial(writing.whole_run, name) for name in WRITING_RUNS},
    **{f"ctranslate2/{name}": partial(writing.beside_ctranslate2, name) for name in WRITING_RUNS if name != "wav2vec2"},
    **{name: partial(photos.whole_run, name) for name in PHOTO_RUNS},
    "long-recordings": partial(writing.transcribe_long, "whisper-tiny"),
    "scifact/embedder-2x": partial(tasks.search_scifact, "embedder-2x"),
    "scifact/vectors": tasks.compare_vectors,
    **{f"peer/{name}": partial(peer.run_peer, name) for name in CONTESTED},
    **{f"shortcut/{name}": partial(shortcuts.feed_smaller, name) for name in CONTESTED},
    "shortcut/dinov2-4x": partial(shortcuts.feed_smaller, "dinov2-4x", metric="k-NN accuracy"),
    **{f"{name}-magnitude": partial(magnitude.prune_by_magnitude, name) for name in TRANSFORMER_RUNS},
    "imagenet/idle": partial(whole_runs.imagenet_run, 0, 1),
    "imagenet/busy": partial(whole_runs.imagenet_run, 4, 0.2),
    **{f"explore/{name}": partial(frontier.explore, name) for name in frontier.SUBJECTS},
    **{
        f"limit/{name}-seed{seed}": partial(frontier.keep_limit, name, seed)
        for name in frontier.SUBJECTS
        for seed in range(3)
    },
    "sweep": frontier.sweep,
    "weeks": weeks.play_weeks,
    "weeks-from-scratch": weeks.last_week_from_scratch,
    "stock-onnx": weeks.compress_stock_export,
    "load": load.tabulate_verdicts,
    "shared-machine": shared_machine.measure_sharing,
    **{f"targets/{target}x": partial(latency_checks.hit_target, target) for target in (1.5, 2, 3)},
    **{f"cost-model/{name}": partial(latency_checks.check_cost_model, name) for name in ("fp32", "int8")},
    "ablation/cut": ablation.ablate_cut,
    "ablation/gates": ablation.ablate_gates,
    "ablation/text-gates": partial(ablation.ablate_text_gates, "answerer-4x"),
    "ablation/distillation": ablation.ablate_distillation,
    "blocks": ablation.ablate_blocks,
    "toolbox-resnet/plain": toolbox.compare_plain,
    **{f"toolbox-resnet/zeros-{zeros}": partial(toolbox.compare_sparsity, zeros) for zeros in (0.5, "2:4", 0.8)},
    "toolbox-resnet/qat": toolbox.compare_qat,
    "toolbox-batches": toolbox.compare_batch_sizes,
    "toolbox-vit/before": toolbox.compare_masking_before,
    "toolbox-vit/beside": toolbox.compare_masking_beside,
    **{f"fp16/{length}": partial(half_precision.compare_half, length) for length in (128, 2048)},
    "sizes": sizes.measure_sizes,
    "oversized/rows": oversized.measure_rows,
    "oversized/inputs": oversized.measure_inputs,
    "oversized/whitening": oversized.measure_whitening,
    "oversized/requests": request_limits.measure_requests,
    "openvino/resnet18": partial(nncf_rival.compare_with_nncf, "1k-resnet18-2x"),
    "openvino/embedder": partial(nncf_rival.compare_with_nncf, "embedder-2x"),
    "serving": serving.measure_photo,
    "feed": feed.measure_feed,
    **{f"zoo/{model}": partial(zoo.shrink, model) for model in zoo.MODELS},
}


def select(name: str) -> list[str]:
    rows = [row for row in ROWS if fnmatch(row, name) or row.startswith(f"{name}/")]
    if not rows:
        raise argparse.ArgumentTypeError(f"no row or group is named {name}; --list shows them")
    return rows


def _run_row(row: str, data: Path) -> None:
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or a row's spinning processes would outlive it.
    record(row, ROWS[row](data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", type=select, default=[ROWS], help="rows, groups or patterns; default: all")
    parser.add_argument("--list", action="store_true", help="print the rows, and run none")
    arguments = parser.parse_args()
    rows, failed = dict.fromkeys(row for group in arguments.only for row in group), []
    if arguments.list:
        print(*rows, sep="\n")
        return
    if not (arguments.data and arguments.data.is_dir()):
        parser.error("name the folder that holds the data")
    for row in rows:
        print(f"== {row}", flush=True)
        # A new process, so that a row inherits no memory or cache, and its failure spares the others.
        process = multiprocessing.get_context("spawn").Process(target=_run_row, args=(row, arguments.data.resolve()))
        start = time.perf_counter()
        process.start()
        process.join()
        print(f"== {row} took {(time.perf_counter() - start) / 60:.1f} min", flush=True)
        failed += [row] if process.exitcode else []
    if failed:
        raise SystemExit(f"These rows failed, and recorded nothing: {' '.join(failed)}")


if __name__ == "__main__":
    main()
