"""What the commands read from stdin, show on a terminal, and do when that terminal closes."""

import contextlib
import gzip
import io
import logging
import os
import signal
import sys

import pytest

from ggpy import llm
from ggpy.llm.tokenizer import Tokenizer
from ggpy_tools import cli
from ggpy_tools.console.progress import Progress
from tests.llm import tiny

HOSTILE = "a\x1b[2J\x9b1m\x07\x7f\tb\r\n"
RUN = "run -m model -b numpy -n 6 --temp 0"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    tiny.write_tokenizer(tiny.write_llama_folder(tmp_path / "model", *tiny.llama()))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def call(words, *more, stdin=b"", terminal=False, encoding="utf-8"):
    """The status, and the bytes of stdout and of stderr."""
    streams = {"stdin": io.BytesIO(stdin), "stdout": io.BytesIO(), "stderr": io.BytesIO()}
    with pytest.MonkeyPatch.context() as patch:
        for name, raw in streams.items():
            raw.isatty = lambda name=name: terminal and name == "stdout"
            patch.setattr(sys, name, io.TextIOWrapper(raw, encoding, write_through=True))
        with pytest.raises(SystemExit) as end:
            cli.main([*words.split(), *more])
        return end.value.code or 0, streams["stdout"].getvalue(), streams["stderr"].getvalue()


def test_a_terminal_is_shown_control_characters_and_a_pipe_gets_them(monkeypatch):
    monkeypatch.setattr(Tokenizer, "stream", lambda *_: iter(HOSTILE))
    assert call(f"{RUN} -p a")[1] == f"{HOSTILE}\n".encode()
    assert call(f"{RUN} -p a", terminal=True)[1] == b"a\\u001b[2J\\u009b1m\\u0007\\u007f\tb\n\n"


@pytest.mark.parametrize(
    "command",
    ["bench -p 0 -n 1 -r 1", "bench -p 0 -n 1 -r 1 -o csv", "explain --html", "convert -o ."],
)
@posix
def test_a_file_name_sends_no_codes_to_a_terminal(folder, command):
    (folder / "model").rename(name := "a\x1b[2J\x9b")
    status, *shown = call(f"{command} -b numpy -m", name, terminal=True)
    assert not status and b"[2J" in shown[0]
    assert not {*b"".join(shown).decode()} & {"\x1b", "\x9b"}


def test_a_logged_name_sends_no_codes_either(capsys):
    with Progress():
        logging.getLogger("ggpy.load").warning("tensor %s", HOSTILE)
    assert capsys.readouterr().err == "tensor a [2J 1m b\n"


def test_redirected_text_is_utf_8_under_a_windows_code_page(monkeypatch):
    monkeypatch.setattr(Tokenizer, "stream", lambda *_: iter("你好"))
    assert call(f"{RUN} -p a", encoding="cp1252")[1] == "你好\n".encode()


@pytest.mark.parametrize(("flag", "pack"), [("", bytes), ("-f -", bytes), ("-f -", gzip.compress)])
def test_run_takes_its_prompt_from_a_pipe(flag, pack):
    reply = "".join(llm.load("model", "numpy").generate("é b", 6, temperature=0))
    piped = call(f"{RUN} --raw {flag}", stdin=pack("é b\n".encode()), encoding="cp1252")
    assert piped[:2] == (0, f"{reply}\n".encode())


@pytest.mark.parametrize("flag", ["", "-f -"])
def test_perplexity_takes_its_text_from_a_pipe(folder, flag):
    (folder / "text").write_bytes(text := b"The quick brown fox.\n")
    status, output, _ = call("perplexity -m model -b numpy -c 8 -f text")
    assert not status
    assert call(f"perplexity -m model -b numpy -c 8 {flag}", stdin=text)[:2] == (0, output)


def test_compiling_is_named_once_however_many_activities_compile(capsys):
    with Progress() as progress:
        for activity in ("loading", "preparing"):
            with progress.doing(activity):
                logging.getLogger("ggpy.compile").info("a kernel")
        logging.getLogger("ggpy.compile").info("one more, for decoding")
    assert len(capsys.readouterr().err.splitlines()) == 1


@contextlib.contextmanager
def hangups(handler):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, before)


@posix
@pytest.mark.parametrize("nohup", [False, True])
def test_a_hangup_leaves_no_part_of_a_model_and_nohup_is_obeyed(folder, monkeypatch, nohup):
    def hang_up_twice(file):
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGHUP)
            tidied.append(True)

    tidied = []
    monkeypatch.setattr(os, "fsync", hang_up_twice)
    with hangups(signal.SIG_IGN if nohup else lambda *_: None):
        assert call("convert model -o out.gguf")[0] == (0 if nohup else 129)
    assert tidied and sorted(os.listdir(folder)) == ["model", "out.gguf"][: 1 + nohup]


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("bench --compare a b -o json", "--output"),
        ("bench --compare a b -p 64", "--n-prompt"),
        ("bench -m model -n 0 --sequences 8", "--sequences"),
        ("explain -m model --pin a=cpu --pin a=numpy", "--pin"),
        ("ops -b numpy --ops NEG -j 2", "--jobs"),
        ("ops -b numpy -m model -j 2", "--jobs"),
        ("test-ops support -b numpy -o NEG --seed 1", "--seed"),
        ("test-ops perf -b numpy -o ADD -p none -j 2", "--jobs"),
        ("test-ops -b numpy -o NEG --list-ops --output csv", "--output"),
    ],
)
def test_a_flag_that_a_mode_would_ignore_is_refused_by_name(words, flag):
    status, output, notices = call(words)
    assert (status, output) == (2, b"") and flag in notices.decode()


def test_a_page_never_replaces_a_users_own(folder):
    (folder / "index.html").write_text(own := '<!doctype html>\n<html lang="en">Mine</html>')
    assert "is not a page of a plan" in call("explain -m model -b numpy --html index.html")[0]
    assert (folder / "index.html").read_text() == own
