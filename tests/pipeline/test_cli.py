import shutil
import subprocess
import sys

import pytest

from slimgate.core import InputError
from slimgate.pipelines.cli.main import main
from slimgate.pipelines.workspace import Workspace


def test_help_imports_no_heavy_library():
    script = (
        "import sys\nfrom slimgate.pipelines.cli.main import main\n"
        "try: main(['run', '--help'])\n"
        "except SystemExit: print({'torch', 'zenml', 'mlflow', 'pydantic'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--speedup" in output
    assert output.endswith("set()\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "quickstart", "--set", "serach.steps=1"], "unknown key serach (did you mean search?)"),
        (["run", "quickstart", "--set", "seed"], "KEY=VALUE"),
        (["run", "quickstart", "--speedup", "fast"], "target.speedup"),
        (["run", "quikstart"], "built-in recipe (quickstart)"),
        (["ui"], "holds no runs"),
    ],
)
def test_bad_input_is_one_line_and_exit_2_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_moved_workspace_says_where_it_came_from(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    Workspace.at(tmp_path / "old").activate()
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(InputError, match=r"was made at .*old"):
        Workspace.at(tmp_path / "new").activate()
