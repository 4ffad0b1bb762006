"""The one reader of text files."""

import gzip
import io

import pytest

import ggpy as gg
from ggpy.formats.files import read_text

TEXT = "one\n\nzwei: é, 一三 and 🙂\u2028\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(mark, name) for mark in ("", "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")]
    + [("\ufeff", "utf-32-le"), ("\ufeff", "utf-32-be")],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, newline):
    (tmp_path / "a").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\ncafé\n".encode("cp1252"), "on line 3"),
        ("a\nb".encode("utf-16")[:-1], "on line 2"),
        (b"a\n" * 500 + b"\0", "on line 501"),
        (bytes(range(256)), "save it as UTF-8"),
        ("Привет, мир".encode("utf-16-le"), "with a byte order mark"),
    ],
)
def test_what_is_no_text_is_refused_and_never_guessed_at(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(gg.FileError, match=f"not UTF-8 text .*{message}"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stream_reads_as_a_file_does_and_stays_open(encoding):
    plain = io.BytesIO(TEXT.encode(encoding))
    for stream in (plain, gzip.open(io.BytesIO(gzip.compress(plain.getvalue())))):  # noqa: SIM115
        assert read_text(stream, "stdin") == TEXT
        assert not stream.closed


@pytest.mark.parametrize("damage", [slice(-9), slice(1, None)])
def test_a_damaged_gzip_stream_is_refused_by_name(damage):
    with (
        gzip.open(io.BytesIO(gzip.compress(TEXT.encode())[damage])) as stream,
        pytest.raises(gg.FileError, match=r"^rows\.gz: (Compressed file ended|Not a gzipped)"),
    ):
        read_text(stream, "rows.gz")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["Привет", "مرحبا", "สวัสดี"])
def test_unmarked_utf16_that_is_also_valid_utf8_is_refused(tmp_path, word, encoding):
    (path := tmp_path / "prompt.txt").write_bytes(word.encode(encoding))
    with pytest.raises(gg.FileError, match=r"not UTF-8 text \(on line 1\).*byte order mark"):
        read_text(path)
