from pathlib import Path

import pytest

from leadout.errors import OutputError
from leadout.outputs import new_folder, require_vacant


def test_an_empty_folder_is_filled_in_place(tmp_path, monkeypatch):
    """A working directory or a mounted volume cannot be renamed over."""
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    with new_folder(Path()) as draft:
        (draft / "result").write_text("whole")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("result", "whole")]
    assert tmp_path.stat().st_mode & 0o077 == 0


def test_a_failure_leaves_an_empty_folder_empty(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path) as draft:
        (draft / "result").write_text("half")
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "new"])
def test_what_appears_meanwhile_is_kept(tmp_path, name):
    out = tmp_path / name
    with pytest.raises(OutputError), new_folder(out) as draft:
        (draft / "result").write_text("ours")
        out.mkdir(exist_ok=True)
        (out / "result").write_text("theirs")
    assert [path.read_text() for path in out.iterdir()] == ["theirs"]


def test_a_path_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="Not a directory"):
        require_vacant(tmp_path / "file" / "runs" / "out")
    with pytest.raises(OutputError, match="name too long"):
        require_vacant(tmp_path / ("x" * 300))
    require_vacant(tmp_path / "runs" / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
