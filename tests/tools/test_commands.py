import csv
import itertools
import json
import os
import signal
import subprocess
import sys
import types
from importlib.metadata import version

import pytest

import ggpy as gg
from ggpy import llm
from ggpy_tools import cli
from ggpy_tools.measure import models
from tests.llm import tiny

COMMAND = [sys.executable, "-c", "from ggpy_tools.cli import main; main()"]


@pytest.fixture
def folder(tmp_path):
    return tiny.write_tokenizer(tiny.write_llama_folder(tmp_path / "model", *tiny.llama()))


@pytest.fixture
def ggpy(capsys):
    """Runs a command in this process, on the numpy backend, and returns stdout and stderr."""

    def call(*arguments):
        with pytest.raises(SystemExit) as end:
            cli.main([*map(str, arguments), "-b", "numpy"])
        assert not end.value.code
        return capsys.readouterr()

    return call


def reply(folder, prompt, **sampling):
    return "".join(llm.load(folder, "numpy").generate(prompt, max_tokens=12, **sampling)) + "\n"


def test_flags_list_backends_and_give_budgets_and_pins(folder, capsys):
    flags = ["-b", "numpy,cpu", "--budget", "numpy=0.375M", "--pin", "blk.0.ffn_up*=cpu", "-c8"]
    with pytest.raises(SystemExit):
        cli.main(["explain", "-m", str(folder), *flags])
    first, second = capsys.readouterr().out.splitlines()[-3:-1]
    assert first.startswith("numpy holds") and "within a budget of 393,216" in first
    assert second.startswith("cpu holds") and second.endswith("layers: blk.0, output.weight")


@pytest.mark.parametrize("flag", ["--budget=7G", "--budget=cpu=7X", "--pin=cpu", "--ray=local"])
def test_a_malformed_split_is_wrong_usage(folder, capsys, flag):
    with pytest.raises(SystemExit) as end:
        cli.main(["explain", "-m", str(folder), flag])
    assert end.value.code == 2 and flag.partition("=")[0] in capsys.readouterr().err


def test_run_uses_the_chat_template_unless_raw(ggpy, folder):
    flags = ["run", "-m", folder, "-p", "a b", "-n", 12, "--temp", 0]
    user, system = {"role": "user", "content": "a b"}, {"role": "system", "content": "b"}
    chat, raw, guided = ggpy(*flags), ggpy(*flags, "--raw"), ggpy(*flags, "--system-prompt", "b")
    assert chat.out == reply(folder, [user], temperature=0)
    assert raw.out == reply(folder, "a b", temperature=0)
    assert guided.out == reply(folder, [system, user], temperature=0)
    assert len({chat.out, raw.out, guided.out}) == 3
    assert raw.err.startswith("prompt: 3 tokens, ")
    assert "generated: 12 tokens, " in raw.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_reads_a_prompt_file_however_it_was_saved(ggpy, folder, encoding):
    (folder / "prompt.txt").write_bytes("a\r\né\r\n".encode(encoding))
    flags = ["-n", 12, "--raw", "--seed", 3, "--top-k", 9]
    result = ggpy("run", "-m", folder, "-f", folder / "prompt.txt", *flags)
    assert result.out == reply(folder, "a\né", seed=3, top_k=9)


def test_a_second_run_compiles_nothing(folder, tmp_path, tuned_backend):
    cache = tmp_path / "kernels"
    flags = ["run", "-m", folder, "-b", tuned_backend, "-p", "a", "--raw", "-n", "4", "--temp", "0"]

    def run():
        environment = os.environ | {"GGPY_CACHE_DIR": str(cache)}
        result = subprocess.run(COMMAND + flags, env=environment, capture_output=True, check=True)
        files = filter(os.path.isfile, cache.rglob("*"))
        return result, {file: file.stat().st_mtime_ns for file in files}

    (first, files), (second, files_after) = run(), run()
    assert b"compiled" in first.stderr
    assert b"compil" not in second.stderr
    assert files_after == files != {}
    assert second.stdout == first.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -m cut.gguf -p a", "FileError: cut.gguf: tensor 'blk.1.ffn_down.weight' ends at"),
        ("explain -m absent.gguf", "FileError: absent.gguf: No such file"),
        ("bench -m llama.gguf -b abacus", "BackendError: "),
        ("devices -b abacus", "BackendError: unknown backend 'abacus'"),
        ("run -m llama.gguf -p a", "no tokenizer"),
        ("run -m model", "either -p TEXT or -f FILE"),
        ("run -m model -f llama.gguf", "llama.gguf: not UTF-8 text"),
        (f"run -m model -f {os.devnull}", "the file is empty"),
        ("run -m model -p a --temp -1", "temperature: expected"),
        ("run -m model -p abababab -c 4", "do not fit in 4"),
        ("bench -m llama.gguf -p many", "-p: expected sizes"),
        ("bench -m llama.gguf -p 0 -n 0", "nothing to time"),
    ],
)
def test_an_error_is_one_line_and_a_failure(folder, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    path, _ = tiny.write(tmp_path, "llama")
    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SystemExit) as end:
        cli.main(arguments.split())
    assert message in end.value.code  # Python prints this to stderr and exits with 1
    assert "\n" not in end.value.code


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_an_endless_run_ends_quietly(tmp_path, ending):
    path, _ = tiny.write(tmp_path, "rwkv7")
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()  # so that no token ends the text
    flags = ["run", "-m", path, "--tokenizer", tmp_path, "-b", "numpy", "-p", "a", "-n", "-1"]
    process = subprocess.Popen(COMMAND + flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        assert process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(60) == (130 if ending == "interrupt" else 1)
        assert process.stderr.read() == b""
    finally:
        process.kill()


def test_bench_counts_every_token_of_every_sequence(ggpy, folder, monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)  # a second a run
    flags = ["-p", "5,8", "-n", 4, "--sequences", "1,3", "-r", 2, "--no-fuse", "-o", "json"]
    results = json.loads(ggpy("bench", "-m", folder, *flags).out)
    assert [(r["test"], r["sequences"], r["samples_ts"]) for r in results] == [
        ("pp5", 1, [5, 5]),
        ("pp8", 1, [8, 8]),
        ("tg4", 1, [4, 4]),
        ("tg4", 3, [12, 12]),
    ]
    assert {(r["backend"], r["fused"]) for r in results} == {("numpy", False)}


def test_bench_reads_different_prompts_together(ggpy, folder, monkeypatch):
    fed, step = [], llm.Model.step
    monkeypatch.setattr(llm.Model, "step", lambda m, x: fed.append([*x.values()]) or step(m, x))
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    flags = ["-p", 5, "-n", 0, "--prompt-sequences", "1,3", "-r", 1, "-o", "json"]
    results = json.loads(ggpy("bench", "-m", folder, *flags).out)
    assert [(r["sequences"], r["samples_ts"]) for r in results] == [(1, [5]), (3, [15])]
    assert [len(x) for x in {*map(tuple, fed[-1])}] == [5, 5, 5]


def test_bench_starts_its_clock_with_every_sequence_at_the_depth(ggpy, folder, monkeypatch):
    sequences, lengths, make = [], [], llm.Sequence.__init__

    def clock():
        lengths.append([len(x) for x in sequences if x._data.handle])
        return len(lengths)

    monkeypatch.setattr(llm.Sequence, "__init__", lambda x, *a: make(x, *a) or sequences.append(x))
    monkeypatch.setattr(models, "time", types.SimpleNamespace(perf_counter=clock))
    flags = ["-p", 4, "-n", 2, "--sequences", 2, "--depth", "0,5", "-r", 1, "-o", "json"]
    results = json.loads(ggpy("bench", "-m", folder, *flags).out)
    assert [r["test"] for r in results] == ["pp4", "tg2", "pp4 @ d5", "tg2 @ d5"]
    assert {r["median_ts"] for r in results} == {4}
    assert lengths[2::4] == [[0], [0, 0], [5], [5, 5]]
    assert lengths[3::4] == [[4], [2, 2], [9], [7, 7]]


def test_a_file_name_stays_text_in_bench_tables(ggpy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write(tmp_path, "llama")[0].rename("=a,b|c.gguf")
    flags = ["bench", "-m", "=a,b|c.gguf", "-p", 0, "-n", 1, "-r", 1]
    (row,) = csv.DictReader(ggpy(*flags, "-o", "csv").out.splitlines())
    assert (row["model_filename"], row["test"]) == ("./=a,b|c.gguf", "tg1")
    assert row["format"] == "ggpy-bench-1"
    assert ggpy(*flags).out.splitlines()[2].startswith(r"| =a,b\|c.gguf | numpy ")


def test_the_cache_type_reaches_the_model(ggpy, tmp_path):
    path, _ = tiny.write(tmp_path, "llama")
    for flags, size in [([], 2), (["-ctk", "f32"], 4), (["--cache-type-k", "q8_0"], 18 / 16)]:
        four_caches = int(4 * 512 * 32 * size)
        assert f" {four_caches:,} of states" in ggpy("explain", "-m", path, *flags).out


@pytest.mark.parametrize("fuse", [True, False])
def test_explain_prints_the_plan_of_the_step_asked_for(ggpy, tmp_path, fuse):
    path, _ = tiny.write(tmp_path, "rwkv7")
    result = ggpy(
        "explain", "-m", path, "-p", 4, "--sequences", 2, *([] if fuse else ["--no-fuse"])
    )
    assert result.out == llm.load(path, "numpy", fuse=fuse).plan(4, 2).explain() + "\n"
    assert "RWKV_WKV7" in result.out


def test_devices_tells_the_usable_from_the_rest(capsys):
    with pytest.raises(SystemExit):
        cli.main(["devices"])
    status = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines())
    assert {name for name in status if status[name] == "usable"} == set(gg.backends())
    assert {"numpy", "cpu", "cuda"} <= set(status)


def test_the_version_is_that_of_the_distribution(capsys):
    with pytest.raises(SystemExit) as end:
        cli.main(["--version"])
    assert (end.value.code, capsys.readouterr().out) == (0, f"ggpy {version('ggpy-runtime')}\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no full device")
def test_a_full_disk_under_stdout_ends_with_one_line():
    with open("/dev/full", "w") as full:
        ended = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (1, b"ggpy: [Errno 28] No space left on device\n")


TERMINATED_AT_THE_LAST_MOMENT = """
import os, signal
from ggpy_tools.cli import main
os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)
main()
"""


def test_a_command_that_is_told_to_end_leaves_no_part_of_its_output(folder, tmp_path):
    command = [sys.executable, "-c", TERMINATED_AT_THE_LAST_MOMENT, "convert", folder]
    assert subprocess.run([*command, "-o", tmp_path / "out.gguf"]).returncode == 143
    assert list(tmp_path.iterdir()) == [folder]
