"""The bookkeeping of the benchmarks, on made-up figures."""

import argparse
import shutil

import pytest

from benchmarks import page, quick, results
from benchmarks.run import ROWS, select


@pytest.fixture(autouse=True)
def copy_of_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGE", shutil.copy(page.PAGE, tmp_path / "results.md"))
    monkeypatch.setattr(page, "FIGURES", shutil.copy(page.FIGURES, tmp_path / "figures.jsonl"))
    monkeypatch.setattr(page, "stamp", lambda row: {"row": row, "CPU": "here", "commit": "abc1234"})


def test_the_page_shows_the_stored_figures():
    assert page.PAGE.read_text(encoding="utf-8") == page.render({})


def test_a_row_replaces_its_own_lines_in_place():
    title = "Hitting the target"
    for target in ("1.5x", "2x", "3x"):
        lines = ((title, {"target": target, "seed": seed, "reported": "2.0×"}) for seed in range(3))
        results.record(f"targets/{target}", lines)
    before, text = page.read_lines(title), page.PAGE.read_text(encoding="utf-8")
    results.record("targets/2x", iter([(title, {"target": "2×", "reported": "a|b"})]))
    after = page.read_lines(title)
    assert after[:3] + after[4:] == before[:3] + before[6:]
    assert (after[3]["reported"], after[3]["seed"], after[3]["commit"]) == ("a|b", "", "abc1234")
    assert "| a/b |" in page.PAGE.read_text(encoding="utf-8")
    page.write_lines(title, before)
    assert page.PAGE.read_text(encoding="utf-8") == text


def test_the_summary_of_load_is_renewed_below_its_prose():
    with page.PAGE.open("a", encoding="utf-8") as file:
        file.write(f"\n## {results.LOAD}\n\nIt needs root.\n")
    for excesses in (["+9.0%"], ["-7.0%", "", "+1.5%"]):
        results.record("load", ((results.LOAD, {"over idle": excess}) for excess in excesses))
    text = page.PAGE.read_text(encoding="utf-8")
    assert "2 of 3 timings ended, and the others found the machine too busy. The largest excess" in text
    assert "over the idle figure is +1.5%." in text
    assert "1 of 1 timings" not in text
    assert "It needs root" in text


@pytest.mark.parametrize(
    ("cpu", "seconds", "remark"), [("new", 60, ""), ("old", 120, ""), ("third", 60, ", matched to another CPU")]
)
def test_a_rival_gets_the_time_of_a_seed_on_its_cpu(monkeypatch, cpu, seconds, remark):
    runs = [("a-seed1", "old", "2 min"), ("a", "new", "1 min"), ("a-seed2", "new", "3 min"), ("ab", "third", "4 min")]
    page.write_lines(results.IMAGENET, [dict(zip(("row", "CPU", "training"), run, strict=True)) for run in runs])
    monkeypatch.setattr(page, "this_cpu", lambda: cpu)
    assert results.to_match(results.IMAGENET, "a", "training")[1:] == (seconds, remark)


def test_rows_are_named_singly_by_group_or_by_pattern():
    assert select("vit") == ["vit"]
    assert select("targets") == ["targets/1.5x", "targets/2x", "targets/3x"]
    assert select("distilbert*magnitude") == ["distilbert-2x-magnitude", "distilbert-4x-magnitude"]
    assert select("*") == list(ROWS)
    with pytest.raises(argparse.ArgumentTypeError, match="no row or group is named target;"):
        select("target")


@pytest.mark.parametrize(
    ("run", "change", "losses"),
    [
        (0, {}, []),
        (0, {"KL": "0.24", "top-1": "77.9", "CPU": "other"}, ["KL", "top-1"]),
        (0, {"speed-up": "1.8×", "time": "126 s"}, ["speed-up", "time"]),
        (0, {"speed-up": "1.8×", "time": "126 s", "CPU": "other"}, []),
        (2, {"KL": "0.9", "speed-up": "1.99×", "CPU": "other"}, ["speed-up"]),
        (2, {"KL": "0.27", "speed-up": "2.4×"}, ["KL", "speed-up"]),
    ],
)
def test_the_quick_benchmark_shows_losses(run, change, losses):
    figures = {"KL": "0.2", "top-1": "80.0", "speed-up": "2.1×", "time": "100 s"}
    reference = figures | {"run": list(quick.RUNS)[run], "CPU": "here"}
    verdicts = quick.judge(reference | change, [reference | {"CPU": "slow", "time": "900 s"}, reference])
    assert [verdict["figure"] for verdict in verdicts if verdict["verdict"] == "LOSS"] == losses
