"""The report as one HTML file that fetches nothing and runs no script."""

import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from slimgate.core.base.figures import in_ms
from slimgate.core.reports.report import Report, side_by_side

GENERATOR = '<meta name="generator" content="slimgate">'
_BINS, _CLASSES_SHOWN = 80, 10
_SHOWN_SHARE = 0.98  # A few slow calls would squeeze all others into one bin.
_MEANINGS = {
    "top-1": "how often the likeliest answer is the right one",
    "recall of rare words": "the mean probability of a rare word that the text has used before",
    "perplexity": "how surprised the model is by the text; lower is better",
    "WER": "words that are wrong, missing or added, in percent; lower is better",
    "word accuracy": "100 less the WER",
    "BLEU": "how many runs of words a text shares with its reference",
    "chrF": "the same for runs of characters",
    "prefill": "reading a whole prompt",
    "decoding, one token": "writing one more token",
    "latency, median": "half of the calls are faster",
    "latency, p95": "19 of 20 calls are faster",
    "peak memory": "what loading and running the model take",
    "compressed size": "after gzip",
    "parameters": "the number of weights",
    "MACs": "multiply-adds for one sample",
}
# An embedder's titles are put together from these phrases.
_MEANINGS_OF_PHRASES = {
    "varied text": "on built-in texts of many subjects",
    "neighbour overlap": "the share of a text's ten nearest, by the teacher, that are found",
    "cosine to the teacher": "how alike the two vectors of a text are",
    "on the teacher's index": "with this model's queries on the teacher's documents",
}
_STAGE_MEANINGS = {
    "teacher": "the model as it came",
    "cut": "made smaller, before any training",
    "refit": "its layers repaired by least squares",
    "sparsity": "with weights set to zero",
    "masked": "trained on masked patches",
    "fine-tune": "trained to imitate the teacher",
    "qat": "trained to bear int8's rounding",
    "export": "the file that ships",
}


def render_report(report: Report) -> str:
    text = Path(__file__).with_name("report_page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(code=_with_code, duration=_duration, in_ms=in_ms)
    return environment.from_string(text).render(
        report=report,
        figures=[(*row, _meaning(row[0], report)) for row in side_by_side(report.teacher, report.student)],
        stage_meanings=_STAGE_MEANINGS,
        is_narrower=any(kept < units for kept, units in report.kept.values()),
        histogram=_histogram(report),
        frontier=_frontier(report),
        suffered=(report.class_losses or [])[:_CLASSES_SHOWN],
    )


def _histogram(report: Report) -> dict[str, Any] | None:
    calls = {"teacher": report.teacher.latencies_ms, "student": report.student.latencies_ms}
    if not all(calls.values()):
        return None
    end = 1.1 * max(float(np.quantile(values, _SHOWN_SHARE)) for values in calls.values())
    counts = {role: np.histogram(np.minimum(values, end), _BINS, (0, end))[0] for role, values in calls.items()}
    target = report.target
    wanted = report.teacher.latency_ms(report.workload) / target.speedup if target.speedup else target.latency_ms
    return {
        "heights": {role: (values / values.max()).tolist() for role, values in counts.items()},
        "ticks": [(share, share * end) for share in (0, 0.25, 0.5, 0.75, 1)],
        "target": wanted / end if wanted and wanted < end else None,
    }


def _frontier(report: Report) -> dict[str, Any] | None:
    """Where each point and each tick lies, as a share of the plot's width or height."""
    if not report.shortcuts:
        return None
    points = report.frontier()
    fastest = max(2, math.ceil(max(point.speedup for point in points)))
    top = math.ceil(max(point.points for point in points))
    span = 2 * max(1, math.ceil((top - min(point.points for point in points)) / 2))
    return {
        "points": [(point, point.speedup / fastest, (top - point.points) / span) for point in points],
        "speedups": [(speedup, speedup / fastest) for speedup in range(0, fastest + 1, math.ceil(fastest / 8))],
        "scores": [(top - share * span, share) for share in (0, 0.5, 1)],
    }


def _meaning(title: str, report: Report) -> str:
    """Explains a row of the table of figures."""
    if title == report.metric and title not in _MEANINGS:
        return "the task's measure of quality, in points"
    phrases = [meaning for phrase, meaning in _MEANINGS_OF_PHRASES.items() if phrase in title]
    return _MEANINGS.get(title, "; ".join(phrases))


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def _with_code(sentence: str) -> Markup:
    """Commands stand between backticks."""
    parts = sentence.split("`")
    return Markup().join(Markup("<code>{}</code>").format(x) if n % 2 else x for n, x in enumerate(parts))
