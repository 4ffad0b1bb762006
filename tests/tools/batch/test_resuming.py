"""A batch job that is stopped, and started again."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import ggpy as gg
from ggpy.llm import saving
from ggpy_tools.batch.journal import Journal, open_journal
from tests.llm import tiny
from tests.tools.batch import expected

FLAGS = "-n 3 --temp 0 -np 2 -o out.jsonl"
ROWS = expected.numbered(7)
PROGRESS = Path("out.jsonl.progress")

DIES_AT_THE_FOURTH_ROW = """
import os
from ggpy_tools import cli
from ggpy_tools.batch.journal import Journal

add = Journal.add
Journal.add = lambda self, *row: os.kill(os.getpid(), 9) if len(self) == 3 else add(self, *row)
cli.main()
"""


@pytest.fixture
def added(monkeypatch):
    """The lines whose results are made from now on."""
    lines, add = [], Journal.add
    monkeypatch.setattr(Journal, "add", lambda *call: lines.append(call[1]) or add(*call))
    return lines


@pytest.fixture
def interrupted(batch):
    def add_two(self, *row):
        if len(self) == 2:
            raise KeyboardInterrupt
        add(self, *row)

    with pytest.MonkeyPatch.context() as patch:
        add = Journal.add
        patch.setattr(Journal, "add", add_two)
        assert batch(FLAGS, ROWS)[:2] == (130, [])


def test_a_killed_job_loses_and_repeats_no_row(batch, folder, added):
    batch("-n 0", ROWS)
    flags = f"batch -m model -f in.jsonl -b numpy --precision exact {FLAGS}".split()
    assert subprocess.run([sys.executable, "-c", DIES_AT_THE_FOURTH_ROW, *flags]).returncode
    assert not Path("out.jsonl").exists()
    Path("model").rename("moved")
    status, results, notices = batch(f"{FLAGS} -m moved -np 3")
    assert (status, results, sorted(added)) == (0, expected.generated(ROWS, 3), [4, 5, 6, 7])
    assert "going on after 3 of 7 rows" in notices
    assert sorted(path.name for path in folder.iterdir()) == ["in.jsonl", "moved", "out.jsonl"]


def test_the_progress_of_version_1_is_still_taken_up(batch, added):
    shutil.copy(Path(__file__).with_name("version-1.progress"), PROGRESS)
    assert batch(FLAGS, ROWS).results == expected.generated(ROWS, 3)
    assert sorted(added) == [3, 4, 5, 6, 7]


def test_a_job_goes_on_only_with_its_own_input_model_and_settings(batch, folder, interrupted):
    tiny.write_llama_folder(folder / "other", *tiny.llama(biases=True), attention_bias=True)
    assert "begun with --temp 0.0;" in batch(f"{FLAGS} --temp 1").status
    assert "begun with --score false;" in batch(f"{FLAGS} --score").status
    assert "begun with another model;" in batch(f"{FLAGS} -m other").status
    assert "begun with another input;" in batch(FLAGS, [*ROWS[:-1], ROWS[0]]).status
    assert batch(FLAGS, ROWS)[:2] == (0, expected.generated(ROWS, 3))


def test_a_tokenizer_is_known_by_its_content(batch, folder, interrupted):
    shutil.copytree("model", "words")
    tiny.write_tokenizer(folder / "model", "{{ messages[0].content }}")
    assert "begun with another tokenizer;" in batch(FLAGS).status
    assert batch(f"{FLAGS} --tokenizer words")[:2] == (0, expected.generated(ROWS, 3))


def test_a_job_that_had_no_tokenizer_does_not_go_on_with_one():
    with contextlib.suppress(KeyboardInterrupt), open_journal(PROGRESS, {"tokenizer": {}}) as job:
        job.add(1, {})
        raise KeyboardInterrupt
    later = open_journal(PROGRESS, {"tokenizer": {"tokens": "a"}})
    with pytest.raises(gg.FileError, match="another tokenizer"), later:
        pass


def test_a_job_goes_on_in_a_release_that_reads_one_more_setting(batch, interrupted, monkeypatch):
    def one_more(checkpoint):
        identity = identify(checkpoint)
        return identity | {"settings": identity["settings"] | {"novelty": "1"}}

    identify = saving.identify
    monkeypatch.setattr(saving, "identify", one_more)
    assert batch(FLAGS)[:2] == (0, expected.generated(ROWS, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 2", "it has version 2, and this ggpy reads 1"),
        ("PRAGMA application_id = 7", "not the progress of a batch job"),
        ("UPDATE results SET result = '{'", "progress is damaged"),
        (None, "progress is damaged"),
    ],
)
def test_progress_that_cannot_be_read_is_refused_and_kept(batch, interrupted, change, message):
    if change:
        with contextlib.closing(sqlite3.connect(PROGRESS, isolation_level=None)) as database:
            database.execute(change)
    else:
        PROGRESS.write_bytes(PROGRESS.read_bytes()[:1000])
    assert message in batch(FLAGS).status
    assert PROGRESS.exists() and not Path("out.jsonl").exists()


def test_two_jobs_cannot_write_one_output(batch):
    with open_journal(PROGRESS, {}):
        assert "another job is writing the same output" in batch(FLAGS, ROWS).status
        assert PROGRESS.exists()


def test_an_input_that_changes_under_a_job_stops_it(batch, monkeypatch):
    monkeypatch.setattr(Journal, "add", lambda *_: Path("in.jsonl").write_text("{}"))
    assert "the file changed while the job was running" in batch(FLAGS, ROWS).status
