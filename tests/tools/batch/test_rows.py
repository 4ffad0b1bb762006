"""`ggpy batch` in one process: its results, its bad rows and its files."""

import datetime
import json

import pytest

from ggpy import llm
from ggpy_tools.batch import rows as reading
from tests.llm import tiny, vocabularies
from tests.tools.batch import expected
from tests.tools.batch.expected import SPACE, START


def test_rows_join_and_leave_one_batch_and_each_is_as_if_alone(batch, folder, monkeypatch, steps):
    rows = expected.numbered(9)
    stop = expected.greedy(rows[1]["prompt"], 3)[-1]
    monkeypatch.setattr(expected, "END", stop)
    monkeypatch.setattr(llm.Model, "stop_tokens", {stop})
    status, results, notices = batch("-n 6 --temp 0 -np 3 -o out.jsonl", rows)
    assert (status, results) == (0, expected.generated(rows, 6))
    assert {result["finish"] for result in results} == {"stop", "length"}
    assert max(map(len, steps)) == len(steps[4]) == 3  # the row that stopped has a successor
    assert "generating 9 rows: 50%" in notices
    assert sorted(path.name for path in folder.iterdir()) == ["in.jsonl", "model", "out.jsonl"]


def test_a_chat_begins_with_the_start_token_that_its_template_leaves_out(batch, folder):
    scores = {"▁": 0, "a": 0}
    values = vocabularies.pieces(scores) | {"tokenizer.chat_template": "{{ messages[0].content }}"}
    flags = f"--tokenizer {vocabularies.write(folder, values).name} --score"
    (result,) = batch(flags, [{"prompt": "a", "completion": "aa"}]).results
    start, space, a = values["bos_token_id"], 256, 257
    assert result["logprob"] == pytest.approx(expected.logprob([start, space, a, a, a], 3), 1e-5)


def test_text_and_chats_get_the_replies_of_generate(batch):
    model = llm.load("model", "numpy", precision="exact")
    user, system = {"role": "user", "content": "a b"}, {"role": "system", "content": "b"}
    rows = [{"prompt": "a b"}, {"messages": [system, user]}]
    plain, chat, guided = (
        "".join(model.generate(prompt, 8, temperature=0))
        for prompt in ("a b", [user], [system, user])
    )
    assert len({plain, chat, guided}) == 3
    for flags, first in {"": chat, "--raw": plain, "--system-prompt b": guided}.items():
        results = batch(f"-n 8 --temp 0 {flags}", rows).results
        assert [result["output"] for result in results] == [first, guided]
    (result,) = batch("-n 8 --temp 0 --system-prompt b", [{"messages": [user]}]).results
    assert result["output"] == guided


def test_a_seed_gives_each_row_its_own_draws_whatever_the_batch(batch):
    rows = [{"prompt": [5]}] * 4
    alone, together = (batch(f"-n 6 --seed 1 -np {size}", rows).results for size in (1, 4))
    assert alone == together != batch("-n 6 --seed 2").results
    assert len({tuple(result["output_ids"]) for result in alone}) == 4


def test_scores_are_the_log_probabilities_of_a_text_or_its_completion(batch):
    long = (tiny.TOKENS * 8)[:300]
    cases = [
        ({"text": "xy</s>"}, [START, SPACE, *b"xy</s>"], 1),
        ({"prompt": "x", "completion": "yz"}, [START, SPACE, *b"xyz"], 3),
        ({"prompt": "x ", "completion": "a"}, [START, SPACE, *b"x", 259], 3),  # 259 is " a"
        ({"prompt": [7], "completion": [8, 9]}, [7, 8, 9], 1),
        ({"prompt": long}, long, 1),
    ]
    results = batch("--score --raw", [row for row, *_ in cases]).results
    for result, (_, ids, first) in zip(results, cases, strict=True):
        assert result["tokens"] == len(ids) - first
        assert result["logprob"] == pytest.approx(expected.logprob(ids, first), rel=1e-5)

    (result,) = batch("--score", [{"prompt": "x", "completion": "yz"}]).results
    ids = llm.load("model", "numpy").tokenizer.encode("[user]x</s>[assistant]yz", False)
    assert result["logprob"] == pytest.approx(expected.logprob(ids, len(ids) - 2), rel=1e-5)


def test_a_reply_ends_where_the_context_does(batch):
    (result,) = batch("-n -1 --temp 0 -c 6", [{"prompt": [1, 2, 3]}]).results
    assert (result["output_ids"], result["finish"]) == (expected.greedy([1, 2, 3], 4), "context")


BAD_LINES = {
    b'{"prompt": "a"': "not JSON: Expecting ',' delimiter at column 15",
    b"[1, 2]": "expected an object",
    b'{"question": "a"}': "no 'prompt' or 'messages' or 'text'",
    b'{"prompt": ""}': "expected text, chat messages or token ids",
    b'{"prompt": 4.5}': "expected text, chat messages or token ids",
    b'{"prompt": [1, 999]}': "999 is outside the vocabulary",
    b'{"prompt": [1, "a"]}': "a flat list of integers",
    b'{"messages": ["a"]}': "chat: expected a list of",
    b'{"prompt": "caf\xe9"}': "not UTF-8 text",
    b'{"prompt": "\\ud800", "id": "\\ud800"}': "not valid Unicode",
    b'{"prompt": "' + b"x" * 70 + b'"}': "do not fit in the context of 64",
    b"[" * 4000: "",  # too deep or not JSON, by the version of Python
    b'{"prompt": ' + b"[" * 99 + b"]" * 99 + b"}": "nested too deeply",
    b"x" * 12000: "longer than 5000 characters",
}


@pytest.mark.parametrize("mode", ["-n 2 --temp 0", "--score"])
def test_a_bad_row_is_reported_by_its_line_and_the_others_go_on(batch, folder, monkeypatch, mode):
    monkeypatch.setattr(reading, "LONGEST_LINE", 5000)
    flags, good = f"{mode} -c 64 -np 2", b'{"prompt": [1, 2]}'
    (alone,) = batch(flags, [json.loads(good)]).results
    (folder / "in.jsonl").write_bytes(b"\n".join([good, b"", *BAD_LINES, good]))
    status, (first, *bad, last), notices = batch(flags)
    assert (status, first, last) == (3, alone, alone | {"line": len(BAD_LINES) + 3})
    for line, (result, message) in enumerate(zip(bad, BAD_LINES.values(), strict=True), 3):
        assert result["line"] == line and message in result["error"]
        assert f"in.jsonl, line {line}: {result['error']}" in notices


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows_with_blank_lines_just_works(batch, folder, encoding):
    rows = [{"id": "é", "text": "x\u2028🙂"}, {"id": 2, "text": "y"}]
    plain = batch("--score", rows).results
    first, second = (json.dumps(row, ensure_ascii=False) for row in rows)
    (folder / "in.jsonl").write_bytes(f"{first}\r\n \r\n\ufeff{second}\r\n\r\n".encode(encoding))
    assert batch("--score")[:2] == (0, [plain[0], plain[1] | {"line": 3}])


def test_parquet_is_read_and_written_with_the_kept_fields(batch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows, day = expected.numbered(3), datetime.date(2020, 1, 2)
    table = [{"id": row["id"], "ids": row["prompt"], "day": day} for row in rows] + [{"id": 9}]
    parquet.write_table(arrow.Table.from_pylist(table), "in.parquet", row_group_size=2)
    flags = "-f in.parquet -o out.parquet --field ids --keep id,day -n 3 --temp 0"
    assert "in.parquet, row 4: it has no 'ids'" in batch(flags).notices
    *good, bad = parquet.read_table("out.parquet").to_pylist()
    assert good == [row | {"day": day, "error": None} for row in expected.generated(rows, 3)]
    assert (bad["id"], bad["output_ids"]) == (9, None)

    batch("-o out.parquet --score", [{"id": 1, "text": "x"}, {"id": "b", "text": "y"}])
    assert parquet.read_table("out.parquet")["id"].to_pylist() == ["1", '"b"']


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("", "\n\n", "in.jsonl: the file has no rows"),
        ("", "a,b\n1,2\n", "no row can be used; line 1: it is not JSON"),
        ("", '[\n{"prompt": "a"}\n]', "one JSON object on each line"),
        ("", "PAR1 and no more", "in.jsonl: "),
        ("--field question", None, "no row can be used; line 1: it has no 'question'"),
        ("-f model", None, "model: Is a directory"),
        ("-f absent", None, "absent: No such file"),
        ("-o in.jsonl", '{"line": 1, "prompt": "a"}', "a file that is being read"),
        ("-o model/config.json", None, "this exists and is not a file of results"),
        ("-o absent/out.jsonl", None, "its folder does not exist"),
        ("-o out.jsonl --system-prompt a --raw", None, "needs a chat template"),
        ("-n 0", None, "-n: expected 1 or more"),
        ("--top-p 2", None, "top_p: expected"),
        ("--keep id,labl", '{"id": 1, "label": 1, "prompt": "a"}', "no row has a field 'labl'"),
        ("-o out.xlsx", None, "cannot write this format"),
        ("-o out.parquet.gz", None, "cannot write this format"),
        ("-o out.jsonl.zst", None, "cannot write this format"),
        ("--keep tokens", None, "a field 'tokens' of its own"),
    ],
)
def test_a_job_that_cannot_work_is_refused_and_leaves_nothing(
    batch, folder, flags, content, message
):
    (folder / "in.jsonl").write_text(content or '{"prompt": "a"}')
    assert message in batch(flags).status
    assert sorted(path.name for path in folder.iterdir()) == ["in.jsonl", "model"]
