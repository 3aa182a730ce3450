"""After a miss, what was reachable and the flags that get it."""

import math
from typing import TYPE_CHECKING

from slimgate.core.base.figures import three_digits

if TYPE_CHECKING:
    from slimgate.core.reports.report import Report

_SPARE = 1.03  # The next timing will differ a little.


def advise(report: "Report", missed_latency: bool) -> str | None:
    limit, sentences = report.target.max_drop, []
    if missed_latency:
        sentences.append(f"What was reached is {report.speedup:.2f}×, which `{_flag_for_speed(report)}` asks for.")
    drop = max([report.drop or 0.0, *(score.drop for score in report.further if score.max_drop is None)])
    if limit is not None and drop > limit:
        sentences.append(f"`--max-drop {math.ceil(10 * drop) / 10:g}` accepts this model's loss.")
        if report.target.limits_latency:
            sentences.append(f"`--max-drop {limit:g}` with no other target finds the fastest model inside the limit.")
    return " ".join(sentences) or None


def _flag_for_speed(report: "Report") -> str:
    if report.target.latency_ms:
        return f"--latency-ms {three_digits(_SPARE * report.student.latency_ms(report.workload))}"
    return f"--speedup {max(1, math.floor(100 * report.speedup_interval[0] / _SPARE) / 100):g}"
