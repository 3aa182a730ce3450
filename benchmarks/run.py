"""Run the benchmarks on a folder with imagewoof/, sst2/ and wikitext2/, and put the figures in docs/results.md."""

import argparse
import warnings
from functools import partial
from pathlib import Path

from benchmarks.ablation import ablate_blocks, ablate_resnet18
from benchmarks.common import RUNS, TRANSFORMERS, save
from benchmarks.latency_checks import check_cost_model, hit_targets
from benchmarks.magnitude import prune_by_magnitude
from benchmarks.peer import run_peer
from benchmarks.results import record
from benchmarks.sizes import measure_sizes
from benchmarks.toolbox import compare_batch_sizes, compare_on_resnet, compare_on_vit
from benchmarks.whole_runs import whole_run
from benchmarks.zoo import sweep_zoo

SUITES = {
    **{name: partial(whole_run, name) for name in RUNS},
    "peer": run_peer,
    **{f"{name}-magnitude": partial(prune_by_magnitude, name) for name in TRANSFORMERS},
    "targets": hit_targets,
    "cost-model": check_cost_model,
    "ablation": ablate_resnet18,
    "blocks": ablate_blocks,
    "toolbox-resnet": compare_on_resnet,
    "toolbox-batches": compare_batch_sizes,
    "toolbox-vit": compare_on_vit,
    "sizes": measure_sizes,
    "zoo": lambda _: sweep_zoo(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES), help="default: all")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.only:
        print(f"== {name}", flush=True)
        result = SUITES[name](arguments.data.resolve())
        save(name, result)
        record(name, result)


if __name__ == "__main__":
    main()
