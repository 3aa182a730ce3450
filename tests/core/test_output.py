import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime
import pytest

from slimgate.core import InputError
from slimgate.core.models.bundle import Bundle, Stored
from slimgate.core.models.scores import ClassLoss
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


def contents(folder):
    """What a reader gets who opens each name of a bundle."""
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}


def copies_at_every_step(out, work, monkeypatch):
    """The folder as a kill would leave it, before each change that `work` makes to any name."""
    copies, is_copying = [], False

    def after_a_copy(change):
        def changing(*args, **kwargs):
            nonlocal is_copying
            if not is_copying:
                is_copying = True
                copies.append(shutil.copytree(out, out.with_name(f"killed-{len(copies)}"), symlinks=True))
                is_copying = False
            return change(*args, **kwargs)

        return changing

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "link", "symlink", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        work()
    return copies


@pytest.mark.parametrize(
    ("before", "after"), [("report", "report"), ("report", "bare"), ("bare", "report"), (None, "report")]
)
def test_a_kill_at_any_step_leaves_the_whole_old_bundle_or_the_whole_new_one(
    tmp_path, models, monkeypatch, before, after
):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    report = make_report(samples=1)
    if before:
        write_output(out, models[0], make_report(samples=0) if before == "report" else None)
    old = contents(out)
    killed = copies_at_every_step(
        out, lambda: write_output(out, models[1], report if after == "report" else None), monkeypatch
    )
    new = contents(out)

    found = [contents(folder) for folder in killed]
    assert found == [old] * found.count(old) + [new] * found.count(new)
    assert min(found.count(old), found.count(new)) > len(FILES)
    assert not any(path.is_symlink() for path in out.iterdir())
    for folder in killed[::3]:
        if contents(folder):
            onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
            Stored.open(folder)
        check_output(folder)
        write_output(folder, models[1], report)
        assert (held(folder, models), (folder / "notes.txt").read_text()) == (1, "mine")
        assert {path.name for path in folder.rglob("*")} == FILES | {"notes.txt"}


def refusing(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


def test_a_file_system_without_hard_links(tmp_path, models, monkeypatch):
    write(out := tmp_path / "out", models, 0)
    monkeypatch.setattr(os, "link", refusing)
    killed = copies_at_every_step(out, lambda: write(out, models, 1), monkeypatch)
    assert ({held(folder, models) for folder in killed}, held(out, models)) == ({0, 1}, 1)


def test_a_file_system_without_symbolic_links_never_mixes_two_bundles(tmp_path, models, monkeypatch, messages):
    write(out := tmp_path / "out", models, 0)
    old = contents(out)
    monkeypatch.setattr(os, "symlink", refusing)
    for folder in copies_at_every_step(out, lambda: write(out, models, 1), monkeypatch):
        assert any(contents(folder).items() <= whole.items() for whole in (old, contents(out)))
        check_output(folder)
    assert (held(out, models), "takes no symbolic links" in messages.text) == (1, True)


@pytest.mark.parametrize("change", [lambda _: b"mine", lambda content: content + b" "], ids=["replaced", "edited"])
@pytest.mark.parametrize("name", sorted(FILES))
def test_a_file_that_the_user_has_changed_is_not_overwritten(tmp_path, models, name, change):
    write(tmp_path, models, 0)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    before = contents(tmp_path)
    for attempt in (lambda: check_output(tmp_path), lambda: write(tmp_path, models, 1)):
        with pytest.raises(InputError, match=f"{name} is not from slimgate, or has been changed"):
            attempt()
    assert (contents(tmp_path), {path.name for path in tmp_path.iterdir()}) == (before, FILES)


def test_a_report_of_the_users_own_beside_a_bundle_that_has_none(tmp_path, models):
    write_output(tmp_path, models[0], None)
    (tmp_path / "report.json").write_text("{}")
    with pytest.raises(InputError, match=r"report\.json is not from slimgate"):
        check_output(tmp_path)


@pytest.mark.parametrize(
    "bundle", sorted(Path(__file__).parents[1].glob("released/**/manifest.json")), ids=lambda path: path.parent.name
)
def test_a_folder_of_an_earlier_release_is_replaced(tmp_path, models, bundle):
    write(out := shutil.copytree(bundle.parent, tmp_path / "out"), models, 1)
    assert (held(out, models), {path.name for path in out.iterdir()}) == (1, FILES)


def test_a_folder_in_which_an_earlier_release_was_killed_is_mended(tmp_path, models):
    models[0].save(tmp_path)
    models[1].save(tmp_path / ".slimgate-unfinished")
    (tmp_path / ".slimgate-unfinished/manifest.json").replace(tmp_path / "manifest.json")
    write(tmp_path, models, 1)
    assert (held(tmp_path, models), {path.name for path in tmp_path.iterdir()}) == (1, FILES)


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


def test_the_page_keeps_names_as_text():
    losses = [ClassLoss(name=name, samples=40, teacher=1, student=0.5) for name in ("<script>&", "{{ 7 * 7 }}")]
    page = render_report(make_report(class_losses=losses, missed=["<b>late"]))
    assert page.index("&lt;script&gt;&amp;") < page.index("{{ 7 * 7 }}")
    assert "Target missed" in page
    assert not any(markup in page for markup in ("<script", "<b>late"))


def test_whoever_may_read_one_file_of_a_bundle_may_read_all(teacher, tmp_path):
    teacher.save(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
