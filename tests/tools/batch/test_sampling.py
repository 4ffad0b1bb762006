"""Penalties, biases, grammars, logprobs, samples and choices, as flags and as a row's fields."""

import csv
import json
import re
from pathlib import Path

import pytest

from ggpy import llm
from ggpy.llm.speculation import speculator
from ggpy_tools import cli
from tests.llm import tiny
from tests.tools.batch import expected
from tests.tools.batch.expected import SPACE, START

SCHEMA = {"enum": ["x y"]}


@pytest.fixture
def run(capsys):
    def call(*flags):
        with pytest.raises(SystemExit) as end:
            cli.main(["run", "-m", "model", "-b", "numpy", "-p", "a", "-n", "12", *flags])
        out, notices = capsys.readouterr()
        return end.value.code or 0, out.removesuffix("\n"), notices

    return call


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_and_a_bias_come_from_a_flag_or_a_row(batch, name):
    rows = [{"prompt": [5]}, {"prompt": [5], name: 0}, {"prompt": [5], "logit_bias": {"9": 90}}]
    rows.append({"prompt": [5], name: 0, "logit_bias": [[7, False], [8, 90], [9, 50]]})
    flags = f"-n 2 --temp 0 -l 7+100 -l 7-10 -l 8+50 --{name.replace('_', '-')} 70"
    replies = [result["output_ids"] for result in batch(flags, rows).results]
    assert replies[:2] == [[7, 8], [7, 7]] and replies[2][0] == 9 and replies[3] == [8, 8]


def test_a_rows_grammar_takes_the_place_of_the_jobs(batch):
    openai = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    own = [{}, {"grammar": 'root ::= "123"'}, {"json_schema": json.dumps(SCHEMA)}]
    rows = [{"prompt": "a"} | x for x in (*own, {"response_format": openai}, {"regex": "("})]
    status, (*good, bad), _ = batch("-n 12 --regex [x-z]{3}", rows)
    first, *others = (result["output"].strip() for result in good)
    assert re.fullmatch("[x-z]{3}", first) and others == ["123", '"x y"', '"x y"']
    assert status == 3 and "regex" in bad["error"] and {x["finish"] for x in good} == {"stop"}


@pytest.mark.parametrize("flags", ["--regex (", "--grammar root", "-l 999+1", "-j [", "-jf absent"])
def test_a_wrong_flag_ends_the_job_and_blames_no_row(batch, flags):
    status, results, _ = batch(flags, [{"prompt": "a"}])
    assert status.startswith("ggpy: ") and not results


def test_run_reads_a_grammar_or_a_schema_however_it_was_saved(run):
    Path("a.gbnf").write_bytes('root ::= "é" more\r\nmore ::= "1"\r\n'.encode("utf-8-sig"))
    Path("a.json").write_bytes(json.dumps(SCHEMA, indent=1).encode("utf-16"))
    assert run("--grammar-file", "a.gbnf")[:2] == (0, "é1")
    assert run("-jf", "a.json")[:2] == run("-j", json.dumps(SCHEMA))[:2] == (0, '"x y"')


def test_a_reply_ends_before_a_flags_stop_text(run, batch):
    assert run("--regex", r"xy\nz,w", "-r", ",", "-r", r"\n")[:2] == (0, "xy")
    rows = [{"prompt": "a"}, {"prompt": "a", "stop": "z"}]
    assert [x["output"] for x in batch("--regex x,yz -r ,", rows).results] == ["x", "x,y"]


@pytest.mark.parametrize("flags", ["--spec-type ngram-simple", "-md model"])
def test_drafts_are_counted_and_leave_the_reply_as_it_is(run, batch, monkeypatch, flags):
    # Otherwise the steps' measured times would decide whether to draft.
    monkeypatch.setattr(speculator, "draft_lengths", lambda all, *_: [len(x[:2]) for x in all])
    _, text, notices = run(*f"--temp 0 -n 20 -l 120+99 {flags}".split())
    accepted, drafted = map(int, re.search(r"drafts: (\d+) of (\d+) accepted", notices).groups())
    assert text == "x" * 20 and drafted > 0 and (accepted > 0 or "-md" in flags)
    rows = expected.numbered(3)
    assert batch(f"-n 6 --temp 0 {flags}", rows).results == expected.generated(rows, 6)
    assert 'draft="mtp" needs' in batch("--spec-type draft-mtp").status


@pytest.mark.parametrize(
    "flags",
    [
        *("--regex a -j {}", "-l 5", "--stop=", "--spec-type draft-simple"),
        "--spec-type ngram-simple -md model",
    ],
)
def test_flags_that_make_no_sense_are_wrong_usage(run, flags):
    assert run(*flags.split())[0] == 2


def test_logprobs_are_the_models_own(batch):
    own = [{}, {"logprobs": True, "top_logprobs": 3}, {"logprobs": 0}, {"logprobs": False}]
    rows = [{"prompt": [5, 6]} | x for x in own]
    *results, plain = batch("-n 2 --temp 0.5 -l 7+99 --logprobs 1", rows).results
    table = expected.logprobs([5, 6, 7])[1:]
    for result, top in zip(results, (1, 3, 0), strict=True):
        for entry, row in zip(result["logprobs"], table, strict=True):
            found = [entry, *entry.get("top_logprobs", ())]
            ids = [7, *(-row).argsort()[:top]]
            assert [x["id"] for x in found] == ids
            assert [x["logprob"] for x in found] == pytest.approx(row[ids], abs=1e-4)
    assert "logprobs" not in plain


def test_the_texts_of_tokens_keep_their_spaces(batch):
    (result,) = batch("--score --logprobs 0", [{"text": "x a b"}]).results
    assert [entry["token"] for entry in result["logprobs"]] == [" ", "x", " a", " b"]


def test_samples_differ_and_share_one_prefill(batch, steps):
    row = {"prompt": tiny.TOKENS[:30], "seed": 4}
    (result,) = batch("-n 3 --samples 3 --no-cache-prompt", [row]).results
    assert sum(map(sum, steps)) < 2 * 30
    replies = [each["output_ids"] for each in result["outputs"]]
    model = llm.load("model", "numpy", precision="exact")
    assert replies[0] == list(model.generate_tokens(row["prompt"], 3, seed=4))
    assert len({*map(tuple, replies)}) == 3 and result["tokens"] == sum(map(len, replies))
    assert batch("-n 3 -np 2", [row | {"n": 3}]).results == [result]


@pytest.mark.parametrize("flags", ["", "--no-cache-prompt -np 5"])
def test_choices_are_scored_after_one_prefill(batch, steps, flags):
    prompt = tiny.TOKENS[:30]
    best = expected.greedy(prompt, 2)
    choices = [best, [best[0], best[1] + 1], [9], [8, 7, 6]]
    rows = [{"prompt": [1, 2]}] * 3 + [{"prompt": prompt, "choices": choices}]
    result = batch(f"--score --logprobs 0 {flags}", rows).results[-1]
    assert sum(map(sum, steps)) < 2 * 30 and result["tokens"] == 8
    assert [each["is_greedy"] for each in result["choice_scores"]] == [True, False, False, False]
    for each, ids in zip(result["choice_scores"], choices, strict=True):
        wanted = [row[x] for row, x in zip(expected.logprobs(prompt + ids)[29:], ids)]
        assert [x["logprob"] for x in each["logprobs"]] == pytest.approx(wanted, abs=1e-4)
        assert each["logprob"] == pytest.approx(sum(wanted), rel=1e-5)


def test_a_choice_of_text_is_scored_as_a_completion_is(batch):
    Path("in.csv").write_text('prompt,choices\nx ,"[""a"", ""yz""]"\nx,"[""y"", """"]"\n')
    _, (result, bad), _ = batch("--score --raw -f in.csv")
    joined, apart = [START, SPACE, *b"x", 259], [START, SPACE, *b"x", SPACE, *b"yz"]
    wanted = [expected.logprob(joined, 3), expected.logprob(apart, 4)]
    assert [x["logprob"] for x in result["choice_scores"]] == pytest.approx(wanted, rel=1e-5)
    assert "nothing to score" in bad["error"]


def test_rows_to_score_share_a_step_and_a_cached_beginning(batch, steps):
    batch("--score", [{"prompt": [n, 2, 3]} for n in range(5)])
    assert steps == [[2] * 5]
    rows = [{"prompt": [*tiny.TOKENS[:30], n], "completion": [9]} for n in range(4)]
    for flags in ("--no-cache-prompt", "-cram 0", "-cram 9"):
        steps.clear()
        batch(f"--score -np 1 {flags}", rows)
        assert (sum(map(sum, steps)) < 4 * 31) == (flags == "-cram 9")


@pytest.mark.parametrize(
    ("flags", "more"),
    [("-n 2 -s 1 --logprobs 2", {"n": 2}), ("--score --logprobs 0", {"choices": ["a", "b"]})],
)
def test_every_format_holds_the_same_results(batch, flags, more):
    parquet = pytest.importorskip("pyarrow.parquet")

    def present(value):
        if isinstance(value, dict):
            return {name: present(x) for name, x in value.items() if x not in (None, "")}
        return list(map(present, value)) if isinstance(value, list) else value

    results = batch(flags, [{"prompt": "a"} | more, {"prompt": [5, 6]}]).results
    for name in ("out.parquet", "out.csv") * 2:  # a second job knows them for results
        assert batch(f"{flags} -o {name}").status == 0
    assert present(parquet.read_table("out.parquet").to_pylist()) == present(results)
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        for row, result in zip(csv.DictReader(file), results, strict=True):
            cells = {x: y if x == "finish" else json.loads(y) for x, y in row.items() if y}
            assert cells == result
