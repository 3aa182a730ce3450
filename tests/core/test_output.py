import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slimgate.core import InputError
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.reports.output import check_output, read_report, write_output
from slimgate.core.reports.report_page import render_report
from tests.shipped import colour_reader, make_report

FILES = {"manifest.json", "model.onnx", "weights.safetensors", "report.json", "report.html"}


@pytest.fixture(scope="module")
def models():
    return [colour_reader(3, variant) for variant in range(2)]


def write(folder, models, which):
    write_output(folder, models[which], make_report(samples=which))


def held(folder, models):
    """Which of the models the folder holds. It must be whole."""
    which = read_report(folder).samples
    assert Stored.open(folder).onnx.contents() == models[which].onnx.contents()
    return which


@pytest.mark.parametrize("foreign", ["notes.txt", "photos/cat.txt"])
def test_other_files_and_the_permissions_stay(tmp_path, models, foreign):
    out = tmp_path / "out"
    write(out, models, 0)
    (out / foreign).parent.mkdir(exist_ok=True)
    (out / foreign).write_text("mine")
    (out / "link").symlink_to("nowhere")
    out.chmod(0o750)
    write(out, models, 1)
    assert held(out, models) == 1
    assert (out / foreign).read_text() == "mine"
    assert {path.name for path in out.iterdir()} == FILES | {"link", foreign.partition("/")[0]}
    assert (out.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o750, [out])


@pytest.mark.parametrize("moves", range(len(FILES)))
def test_a_kill_leaves_a_whole_model_or_a_refused_one_and_the_next_run_mends_it(tmp_path, models, monkeypatch, moves):
    out, replace, left = tmp_path / "out", Path.replace, list(range(moves))
    write(out, models, 0)
    (out / "notes.txt").write_text("mine")
    monkeypatch.setattr(Path, "replace", lambda *paths: (left.pop(), replace(*paths)))
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)  # A killed process cleans nothing up.
    with pytest.raises(IndexError):
        write(out, models, 1)
    monkeypatch.undo()
    if moves == 1:
        with pytest.raises(InputError):
            Stored.open(out)
    elif moves != 2:
        assert Stored.open(out).onnx.contents() == models[moves > 0].onnx.contents()
    assert not (out / "report.json").exists() or held(out, models) == 1
    write(out, models, 1)
    assert (held(out, models), (out / "notes.txt").read_text()) == (1, "mine")
    assert {path.name for path in tmp_path.rglob("*")} == FILES | {"out", "notes.txt"}


def test_a_full_disk_leaves_the_old_bundle(tmp_path, models, monkeypatch):
    write(tmp_path / "out", models, 0)
    monkeypatch.setattr(Bundle, "save", lambda *_: Path("/dev/full").write_bytes(b"weights"))
    with pytest.raises(OSError, match="No space"):
        write(tmp_path / "out", models, 1)
    assert (held(tmp_path / "out", models), os.listdir(tmp_path)) == (0, ["out"])  # noqa: PTH208


def test_runs_that_write_at_once_leave_one_whole_bundle(tmp_path, models):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write(tmp_path / "out", models, number % 2), range(8)))
    assert held(tmp_path / "out", models) in (0, 1)


def test_the_current_folder_stays_the_current_folder(tmp_path, models, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for which in (0, 1):
        write(Path(), models, which)
    assert held(Path(), models) == 1


def test_a_page_of_the_users_own_is_not_overwritten(tmp_path, models):
    write(tmp_path / "out", models, 0)
    (tmp_path / "out" / "report.html").write_text("<p>mine")
    with pytest.raises(InputError, match=r"report\.html is not from slimgate"):
        check_output(tmp_path / "out")


def test_the_page_ranks_classes_by_their_loss_and_keeps_names_as_text():
    page = render_report(make_report(classes={"fine": 1.0, "{{ 7 * 7 }}": 0.9, "<script>&": 0.5}, missed=["<b>late"]))
    assert page.index("&lt;script&gt;&amp;") < page.index("{{ 7 * 7 }}")
    assert "Target missed" in page
    assert not any(markup in page for markup in ("<script", "<b>late", ">fine<"))


def test_whoever_may_read_one_file_of_a_bundle_may_read_all(teacher, tmp_path):
    teacher.save(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
