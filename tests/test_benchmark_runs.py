import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import runs
from detr_d2.files import write_json


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """The digest is of copies of the source directories, in the working directory."""
    monkeypatch.chdir(tmp_path)
    ignore = shutil.ignore_patterns("__pycache__")
    copies = [shutil.copytree(d, tmp_path / d.name, ignore=ignore) for d in runs.SOURCE_DIRECTORIES]
    monkeypatch.setattr(runs, "SOURCE_DIRECTORIES", copies)


@pytest.mark.parametrize(
    "name", ["detr_d2/modeling/matcher.py", "configs/detr_r50.yaml", "benchmarks/accuracy.py"]
)
def test_results_are_reused_only_while_the_code_is_unchanged(sources, monkeypatch, name):
    assert runs.FOLDER.name == runs.compute_code_digest()
    write_json(runs.FOLDER / "row/done.json", {"AP": 1})
    assert runs.run("row", "no-such-command", settings={}) == {"AP": 1}

    Path(name).write_text(Path(name).read_text() + "\n# changed\n")
    with pytest.raises(RuntimeError, match="digest changed"):
        runs.run("next row", "no-such-command", settings={})
    monkeypatch.setattr(runs, "FOLDER", runs.FOLDER.with_name(runs.compute_code_digest()))
    with pytest.raises(subprocess.CalledProcessError):  # it is run again
        runs.run("row", "no-such-command", settings={})
