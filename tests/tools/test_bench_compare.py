import json
from pathlib import Path

import pytest

from ggpy import llm
from ggpy_tools import cli
from tests.llm import tiny

STORED = Path(__file__).with_name("bench-1.json")


def bench(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        cli.main(["bench", *map(str, arguments)])
    return end.value.code or capsys.readouterr().out


def rows(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_only_changes_beyond_the_noise_are_listed_the_greatest_loss_first(tmp_path, capsys):
    (result,) = json.loads(STORED.read_text())
    result["samples_ts"] = [795, 800, 805]
    result["steps"] = [
        {"name": "ADD", "samples_us": [40, 40, 40]},
        {"name": "NORM", "samples_us": [90, 130, 170]},  # 30% more, but it varies by 40%
        {"name": "MUL_MAT", "samples_us": [699, 700, 701]},
        {"name": "SILU", "samples_us": [5, 5, 5]},
    ]
    (tmp_path / "b.json").write_text(json.dumps([result, result | {"sequences": 8}]))
    whole = "the whole test, for each token"
    assert rows(bench(capsys, "--compare", STORED, tmp_path / "b.json")) == [
        ["tg128", "slower", "1000.0", "1250.0", "+25.0%", "± 2.8%", whole],
        ["tg128", "slower", "500.0", "700.0", "+40.0%", "± 2.0%", "MUL_MAT"],
        ["tg128", "new", "", "5.0", "", "", "SILU"],
        ["tg128", "faster", "50.0", "40.0", "-20.0%", "± 2.0%", "ADD"],
        ["tg128", "gone", "10.0", "", "", "", "EXP"],
        ["tg128, 8 sequences", "new", "", "1250.0", "", "", whole],
    ]


def test_a_profiled_run_has_every_step_and_equals_itself(tmp_path, capsys):
    model, run = tiny.write(tmp_path, "llama")[0], tmp_path / "run.json"
    flags = ["-b", "numpy", "-p", 0, "-n", 2, "-r", 2, "-o", "json", "--profile"]
    run.write_text(bench(capsys, "-m", model, *flags))
    counts = [step["count"] for step in json.loads(run.read_text())[0]["steps"]]
    assert len(counts) < sum(counts) == len(llm.load(model, "numpy").plan().steps)
    assert [row[:2] for row in rows(bench(capsys, "--compare", run, run))] == [["tg2", "same"]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bench-1", "bench-2", "has the format 'ggpy-bench-2'"),
        ("tg128", "tg64", "no test in common"),
        ("990.0", "0", "not the output"),
        ("499.0", "NaN", "not the output"),
        ("[", "<html>", "not the output"),
    ],
)
def test_a_file_that_cannot_be_compared_is_named(tmp_path, capsys, old, new, message):
    (tmp_path / "b.json").write_text(STORED.read_text().replace(old, new))
    error = bench(capsys, "--compare", STORED, tmp_path / "b.json")
    assert message in error and "b.json" in error
