"""`ggpy tune`. The times are real in one test, and given in the others."""

import json

import pytest

import ggpy as gg
from ggpy_tools.cli import main
from ggpy_tools.measure import devices
from tests.recurrences import Recurrence, forms_of

SMALL = ["-b", "cpu", "--rules", "kda", "--heads", "2", "--size", "8"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GGPY_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture
def tune(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["tune", *arguments])
        return ended.value.code, capsys.readouterr().out

    return command


@pytest.fixture
def given_times(monkeypatch):
    """A device on which chunks pay from 42 tokens on, when they are 3% quicker."""

    def times(trial, tokens):
        return {"recurrent": tokens * 1e-6, "chunked": 40e-6, "decomposed": 1.0}

    monkeypatch.setattr(devices.Trial, "times", times)
    monkeypatch.setattr(devices, "rates", lambda device, threads: device.rates)


def stored(folder):
    (path,) = folder.iterdir()
    return json.loads(path.read_text())


def test_it_measures_every_form_and_plans_then_use_that(tune, folder, monkeypatch):
    monkeypatch.setattr(devices, "SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(devices, "SECONDS", 0)
    monkeypatch.setattr(devices, "WIDTH", 64)
    code, text = tune(*SMALL, "-p", "1,2")
    assert code == 0 and "kda, 2 heads of 8" in text and "crossover: " in text and "GB/s" in text
    (entry,) = stored(folder)["forms"]
    counts = {form: [point[0] for point in points] for form, points in entry["points"].items()}
    assert counts == {"recurrent": [1, 2], "chunked": [1, 2], "decomposed": [1, 2]}
    assert (
        "(measured: " in Recurrence("kda", (1, 2, 2, 8)).compile("cpu", precision="fast").explain()
    )


def test_the_crossover_is_where_plans_change(tune, given_times):
    code, text = tune(*SMALL)
    assert code == 0 and "crossover: chunked from 42 tokens\n" in text
    cases = (Recurrence("kda", (1, tokens, 2, 8)) for tokens in (41, 42))
    forms = [forms_of(case.compile("cpu", precision="fast")) for case in cases]
    assert forms == [["recurrent"], ["chunked"]]


def test_the_check_fails_until_the_device_is_tuned(tune, folder, given_times):
    code, text = tune(*SMALL, "--check")
    assert code == 1 and "run `ggpy tune`" in text and not folder.exists()
    tune(*SMALL)
    code, text = tune(*SMALL, "--check")
    rows = [line.split() for line in text.splitlines() if line.endswith("%")]
    assert code == 0 and [row[0] for row in rows] == ["1", "8", "64", "512", "4096"]
    assert [row[-2] for row in rows] == ["recurrent"] * 2 + ["chunked"] * 3


def test_tuning_again_keeps_other_shapes_and_lengths(tune, folder, given_times):
    tune(*SMALL, "-p", "1,64")
    tune(*SMALL, "-p", "8,64")
    tune(*SMALL, "-p", "2", "--sequences", "3")
    counts = [[x[0] for x in entry["points"]["chunked"]] for entry in stored(folder)["forms"]]
    assert counts == [[1, 8, 64], [2]]


def test_times_that_vary_get_a_notice(given_times, monkeypatch, capsys):
    def noisy(trial, tokens):
        trial.spreads.append(0.8)
        return {"recurrent": 1e-6}

    monkeypatch.setattr(devices.Trial, "times", noisy)
    with pytest.raises(SystemExit):
        main(["tune", *SMALL])
    assert "varied by 80%; measure again on an idle machine" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_is_an_error(tune, folder, given_times):
    folder.write_text("a file")
    assert "cannot be written" in tune(*SMALL)[0]
    assert gg.compile(-gg.input("x", 1), "cpu")(x=[1]) == -1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "cpu", "--rules", "lstm"], "unknown rule 'lstm'; known: gdn, kda"),
        (["-b", "cpu", "-p", "8,0"], "tokens must be positive integers"),
        (["-b", "cpu", "-p", ""], "tokens must be positive integers"),
        (["-b", "numpy"], "numpy has no forms to choose between"),
        (["-b", "abacus"], "unknown backend 'abacus'"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_stored(tune, folder, arguments, message):
    assert message in tune(*arguments)[0]
    assert not folder.exists()
