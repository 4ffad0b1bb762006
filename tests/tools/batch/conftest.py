import json
from typing import NamedTuple

import pytest

from ggpy.llm.engine.runner import Runner
from ggpy_tools import cli
from tests.llm import tiny


class Outcome(NamedTuple):
    status: int | str  # an error's message, which Python prints before it exits with 1
    results: list[dict]
    notices: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with a tiny Llama in `model`."""
    tiny.write_tokenizer(tiny.write_llama_folder(tmp_path / "model", *tiny.llama()))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def steps(monkeypatch):
    """For each step from now on, the tokens that each of its sequences feeds."""
    counts, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *call: counts.append(call[1][1].counts) or run(*call))
    return counts


@pytest.fixture
def batch(folder, capsys):
    """`batch(flags, rows)` runs the command in this process; without rows, on the last ones."""

    def run(flags="", rows=None):
        if rows is not None:
            (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        with pytest.raises(SystemExit) as end:
            cli.main(f"batch -m model -f in.jsonl -b numpy --precision exact {flags}".split())
        out, notices = capsys.readouterr()
        if (folder / "out.jsonl").is_file():
            out = (folder / "out.jsonl").read_text("utf-8")
        return Outcome(end.value.code or 0, list(map(json.loads, out.split("\n")[:-1])), notices)

    return run
