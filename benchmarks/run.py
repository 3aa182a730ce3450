"""Run the benchmarks on an Imagewoof folder with train/ and val/, and rewrite docs/results.md and its plot."""

import argparse
import warnings
from functools import partial
from pathlib import Path

from benchmarks.ablation import ablate_blocks, ablate_resnet18
from benchmarks.common import WORK, save
from benchmarks.latency_checks import check_cost_model, hit_targets
from benchmarks.peer import run_peer
from benchmarks.results import HEADLINE, write_results
from benchmarks.whole_runs import RUNS, whole_run
from benchmarks.zoo import sweep_zoo

SUITES = {
    **{name: partial(whole_run, name) for name in RUNS},
    "peer": run_peer,
    "targets": hit_targets,
    "cost-model": check_cost_model,
    "ablation": ablate_resnet18,
    "blocks": ablate_blocks,
    "zoo": lambda _: sweep_zoo(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="*", choices=SUITES, default=list(SUITES), help="default: all")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.only:
        print(f"== {name}", flush=True)
        save(name, SUITES[name](arguments.data.resolve()))
    missing = [name for name in SUITES if not (WORK / f"{name}.json").exists()]
    if needed := [name for name in HEADLINE if name in missing]:
        print(f"The docs are not rewritten until these have run: {', '.join(needed)}")
    else:
        write_results(missing)


if __name__ == "__main__":
    main()
