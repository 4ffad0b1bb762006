"""CSV, compressed files and pipes, and the types of kept columns."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import pytest

from ggpy.llm.engine.reply import Reply
from tests.tools.batch import expected

ROWS = [{"id": "007", "prompt": 'a, "b";\nb', "completion": " é"}, {"id": "8", "prompt": "x"}]
CSV = 'id,prompt,completion\n007,"a, ""b"";\nb", é\n8,x,\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def unnumbered(results):
    return [result | {"line": 0} for result in results]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CSV.encode()),
        ("in.csv", ("Rows; all, of May\n\n" + CSV).replace("\n", "\r\n").encode("utf-8-sig")),
        ("in.csv", 'id;Prompt;completion\n007;"a, ""b"";\nb"; é\n;;\n8;x\n'.encode()),
        ("in.txt", 'id\tprompt\tcompletion\n007\t"a, ""b"";\nb"\t é\n8\tx\t\n'.encode("utf-16")),
        ("in.csv.gz", gzip.compress(CSV.encode())),
        ("in.jsonl.gz", gzip.compress(LINES)),
        ("in.jsonl.bz2", bz2.compress(LINES)),
        ("in.jsonl.xz", lzma.compress(LINES)),
        ("-", LINES),
        ("-", gzip.compress(CSV.encode())),
    ],
    ids=range(10),
)
def test_rows_are_read_from_each_kind_of_file(batch, monkeypatch, name, content):
    plain = batch("--score", ROWS).results
    if name == "-":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    else:
        Path(name).write_bytes(content)
    status, results, _ = batch(f"--score -f {name}")
    assert (status, unnumbered(results)) == (0, unnumbered(plain))


def test_a_csv_of_one_column_keeps_its_commas_and_one_of_settings_its_numbers(batch):
    Path("one.csv").write_text("text\na, b; a\n")
    (plain,) = batch("--score", [{"text": "a, b; a"}]).results
    assert batch("--score -f one.csv").results == [plain | {"line": 2}]
    Path("set.csv").write_text("prompt;Max Tokens;temperature\na;2;0,0\n")
    (plain,) = batch("-n 2 --temp 0", [{"prompt": "a"}]).results
    assert batch("-f set.csv").results == [plain | {"line": 2}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: the quotes do not match"),
        (b"id,prompt\n1,a,b\n", "line 2: it has 3 cells"),
        (b"id,question\n1,a\n", "no header names a column 'prompt'"),
        (b"prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        (gzip.compress(LINES)[:-9], "in.csv: Compressed file ended"),
    ],
    ids=range(5),
)
def test_a_file_that_would_lose_text_is_refused(batch, content, message):
    Path("in.csv").write_bytes(content)
    assert message in batch("-f in.csv").status


@pytest.mark.parametrize("name", ["out.csv", "out.TSV", "out.csv.gz"])
def test_a_table_is_written_as_named_and_holds_no_formula(batch, monkeypatch, name):
    monkeypatch.setattr(Reply, "text", lambda reply: '=1+1,\n"你好"')
    rows = [{"id": "@a", "prompt": "a"}, {"id": -5, "prompt": [5]}, {"id": "-5", "prompt": 1}]
    for _ in range(2):  # the second replaces the first
        assert batch(f"-n 1 --temp 0 -o {name}", rows).status == 3
    opened = gzip.open if name.endswith(".gz") else open
    with opened(name, "rt", encoding="utf-8-sig", newline="") as file:
        header, text, ids, bad = csv.reader(file, delimiter="\t" if "TSV" in name else ",")
    assert header == ["line", "id", "output", "output_ids", "tokens", "finish", "error"]
    assert text == ["1", "'@a", '\'=1+1,\n"你好"', "", "1", "length", ""]
    assert ids == ["2", "-5", "", str(expected.greedy([5], 1)), "1", "length", ""]
    assert bad[1] == "-5" and "expected text" in bad[-1]


def test_json_lines_are_compressed_as_named(batch):
    batch("-n 2 --temp 0 -o out.jsonl.gz", rows := expected.numbered(2))
    packed = Path("out.jsonl.gz").read_bytes()
    assert list(map(json.loads, gzip.decompress(packed).splitlines())) == expected.generated(
        rows, 2
    )
    assert packed[10:].startswith(b"out.jsonl\0")  # the name that an archiver unpacks to


@pytest.mark.parametrize("name", ["mine.csv", "mine.jsonl", "mine.jsonl.gz", "mine.parquet"])
def test_a_users_own_data_is_not_replaced(batch, name):
    if name.endswith("parquet"):
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.table({"line": [1], "verse": ["a"]}), name)
    else:
        own = b"line,verse\n1,a\n" if "csv" in name else b'{"line": 1, "verse": "a"}\n'
        Path(name).write_bytes(gzip.compress(own) if name.endswith("gz") else own)
    before = Path(name).read_bytes()
    assert "is not a file of results" in batch(f"--score -o {name}", ROWS).status
    assert Path(name).read_bytes() == before


def test_a_kept_field_is_found_however_it_is_capitalised(batch):
    (result,) = batch("--score --keep Label", [{"prompt": "a", "label": 1}]).results
    assert result["label"] == 1


def test_kept_columns_keep_their_types_and_lose_nothing_as_json(batch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    nanoseconds, stamp = 1700000000123456789, "2023-11-14 22:13:20.123456789"
    columns = {
        "at": (nanoseconds, arrow.timestamp("ns"), stamp),
        "ats": ([nanoseconds], arrow.list_(arrow.timestamp("ns")), [stamp]),
        "far": (2**31 - 1, arrow.date32(), 2**31 - 1),
        "day": (datetime.date(2020, 1, 2), arrow.date32(), "2020-01-02"),
        "key": (2**63 + 5, arrow.uint64(), 2**63 + 5),
        "small": (7, arrow.int8(), 7),
        "single": (0.5, arrow.float32(), 0.5),
        "price": (decimal.Decimal("1.10"), arrow.decimal128(9, 2), "1.10"),
        "blob": (b"\xff\0", arrow.binary(), "/wA="),
        "kind": ("a", arrow.dictionary(arrow.int32(), arrow.string()), "a"),
        "map": ([("a", 1)], arrow.map_(arrow.string(), arrow.int16()), [["a", 1]]),
        "pair": ([1, 2], arrow.list_(arrow.int8(), 2), [1, 2]),
        "inner": ({"a": None}, arrow.struct({"a": arrow.int8()}), {"a": None}),
        "none": (None, arrow.int16(), None),
    }
    arrays = {name: arrow.array([value] * 2, kind) for name, (value, kind, _) in columns.items()}
    parquet.write_table(arrow.table(arrays | {"prompt": ["a", None]}), "in.parquet")
    flags = f"-f in.parquet --score --keep {','.join(columns)}"
    for _ in range(2):
        assert batch(f"{flags} -o out.parquet").status == 3
    written, given = (
        parquet.read_table(x).select([*columns]) for x in ("out.parquet", "in.parquet")
    )
    assert written.equals(given)
    for result in (batch(flags).results[0], batch(f"{flags} -o out.jsonl").results[1]):
        assert {x: result[x] for x in columns} == {x: each[2] for x, each in columns.items()}


def test_a_tool_in_parquet_has_only_its_own_fields(batch, folder):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (folder / "model/chat_template.jinja").write_text("{{ messages[0].content }}{{ tools }}")
    row = {"messages": [{"role": "user", "content": "a"}], "tools": [{"a": 1}, {"b": 2}]}
    parquet.write_table(arrow.Table.from_pylist([row]), "in.parquet")
    assert batch("--score -f in.parquet")[:2] == (0, batch("--score", [row]).results)
