import json
import sys
from types import SimpleNamespace

import pytest

from leadout.cli import main


@pytest.fixture
def leadout(monkeypatch, capsys):
    """Runs the command in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["leadout", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        status = ended.value.code
        return SimpleNamespace(
            failed=bool(status),
            message=status if isinstance(status, str) else err,
            out=out,
            json=lambda: [json.loads(line) for line in out.splitlines()],
        )

    return run


@pytest.fixture(scope="session")
def prompt_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.csv"
    path.write_text("id,Question\n" + "".join(f"{i},Who leads after {i * 7} turns?\n" for i in range(30)))
    return path
