"""`ggpy perplexity` against float64 NumPy."""

import contextlib
import io
import re

import numpy as np
import pytest

from ggpy import llm
from ggpy_tools import cli
from tests.llm import tiny

TEXT = "The </s> quick brown fox jumps over the lazy dog, twice or thrice."
START, SPACE = 262, 256


def ggpy_output(*arguments):
    """A command's stdout. If it fails, the `SystemExit` has its message."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as end:
            if end.code:
                raise
    return output.getvalue()


def figure(output, label):
    """The numbers on the line that has this label."""
    (line,) = re.findall(rf"^{re.escape(label)} *:(.*)", output, re.MULTILINE)
    return [float(each) for each in re.findall(r"-?\d[\d.e+-]*", line)]


def write_model(folder, **changes):
    settings, weights = tiny.llama(**changes)
    return tiny.write_tokenizer(tiny.write_llama_folder(folder, settings, weights))


@pytest.fixture
def score(tmp_path):
    (tmp_path / "text").write_text(TEXT + "\n")
    flags = ["-m", write_model(tmp_path / "model"), "-f", tmp_path / "text", "-c", 15]
    flags += ["-b", "numpy", "--precision", "exact"]
    return lambda *more: ggpy_output("perplexity", *flags, *more)


def predictions(count=4, **changes):
    """Log-probabilities over the second half of each chunk of 15, and the losses."""
    pieces = {"▁b": 260, "▁": SPACE, "a": 257, "b": 258}
    parts = re.findall("▁b|.", "▁" + TEXT.replace(" ", "▁"))
    tokens = np.array([START, *(pieces.get(part) or ord(part) for part in parts)])
    chunks = tokens[: count * 15].reshape(count, 15)
    model = tiny.llama(**changes)
    logits = [tiny.llama_logits(*model, [START, *chunk[1:]], neox=True)[7:14] for chunk in chunks]
    rows = np.concatenate(logits)
    rows -= np.log(np.exp(rows).sum(-1, keepdims=True))
    return rows, -rows[np.arange(len(rows)), chunks[:, 8:].ravel()]


@pytest.mark.parametrize(("flags", "count"), [([], 4), (["--chunks", 2], 2)])
def test_the_second_half_of_each_chunk_is_scored(score, flags, count):
    _, losses = predictions(count)
    value = np.exp(losses.mean())
    error = value * np.sqrt(losses.var() / (len(losses) - 1))
    output = score(*flags)
    assert figure(output, "Final estimate") == pytest.approx([value, error], rel=1e-4)
    assert float(re.match(r"\[1\](.*)", output)[1]) == pytest.approx(
        np.exp(losses[:7].mean()), 1e-4
    )


@pytest.mark.parametrize("through", ["model", "file"])
def test_the_divergence_is_that_of_the_model_from_the_base(score, tmp_path, through):
    other = write_model(tmp_path / "other", **{"rope.freq_base": 2.0})
    flags = ["--base-model", other]
    if through == "file":
        score("-m", other, "--kl-divergence-base", tmp_path / "saved")
        flags = ["--kl-divergence", "--kl-divergence-base", tmp_path / "saved"]
    output = score(*flags)
    (rows, losses), (base, base_losses) = predictions(), predictions(**{"rope.freq_base": 2.0})
    divergences = (np.exp(base) * (base - rows)).sum(-1)
    expected = {
        "Mean KLD": divergences.mean(),
        "Maximum KLD": divergences.max(),
        "Mean PPL(base)": np.exp(base_losses.mean()),
        "Mean PPL/PPL(base)": np.exp((losses - base_losses).mean()),
        "Same top token": 100 * np.mean(rows.argmax(-1) == base.argmax(-1)),
    }
    assert {label: figure(output, label)[0] for label in expected} == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--kl-divergence"], [("numpy", True), ("numpy", False)]),
        (["--kl-divergence", "--no-fuse"], [("numpy", False), ("numpy", True)]),
        (["--base-backend", "cpu"], [("numpy", True), ("cpu", True)]),
    ],
)
def test_the_base_differs_in_fusion_or_in_backend(score, monkeypatch, flags, expected):
    loads, load = [], llm.load

    def watch(source, backend, **options):
        loads.append((backend, options["fuse"]))
        return load(source, backend, **options)

    monkeypatch.setattr(llm, "load", watch)
    assert abs(figure(score(*flags), "Mean KLD")[0]) < 1e-9
    assert loads == expected


def test_the_base_has_the_runs_caches_unless_a_flag_says_otherwise(score, monkeypatch):
    types, load = [], llm.load
    monkeypatch.setattr(llm, "load", lambda *a, **k: types.append(k["kv_dtype"]) or load(*a, **k))
    for flags in (["--kl-divergence"], ["--base-precision=exact"], ["--base-cache-type-k=f16"]):
        score("-ctk", "q8_0", *flags)
    assert types == ["q8_0", "q8_0", "q8_0", None, "q8_0", "f16"]


def test_the_base_keeps_to_the_budgets_of_the_run(score, monkeypatch):
    budgets, load = [], llm.load
    monkeypatch.setattr(llm, "load", lambda *a, **k: budgets.append(k["budgets"]) or load(*a, **k))
    score("--kl-divergence", "--budget", "numpy=1G")
    assert budgets == [{"numpy": 2**30}] * 2


def test_bad_input_ends_with_its_cause_and_loses_no_file(score, tmp_path):
    saved, text = tmp_path / "saved", tmp_path / "text"
    score("--kl-divergence-base", saved)
    saved.write_bytes(saved.read_bytes()[:-1])
    for flags, message in [
        (["-c", 64], "has 67 tokens, and two chunks need 128"),
        (["--chunks", 0], "expected 1 or more"),
        (["-f", tmp_path / "absent"], "No such file"),
        (["--kl-divergence-base", text], "a file that is being read"),
        (["--kl-divergence", "--kl-divergence-base", text], "not a file that"),
        (["--kl-divergence", "--kl-divergence-base", saved], "truncated"),
    ]:
        with pytest.raises(SystemExit, match=message):
            score(*flags)
    assert text.read_text() == TEXT + "\n"


def test_the_text_and_chunks_must_be_those_of_the_file_of_logits(score, tmp_path):
    score("--kl-divergence-base", tmp_path / "saved", "--chunks", 3)
    flags = ["--kl-divergence", "--kl-divergence-base", tmp_path / "saved"]
    alone = ggpy_output("perplexity", "-m", tmp_path / "model", "-b", "numpy", *flags)
    assert figure(alone, "Final estimate") == pytest.approx(
        figure(score(*flags), "Final estimate"), 1e-2
    )
    (tmp_path / "other").write_text(TEXT[::-1])
    for more, message in [
        (["-f", tmp_path / "absent"], "No such file"),
        (["-f", tmp_path / "other"], "made from another text"),
        (["-c", 16], "has chunks of 15 tokens"),
    ]:
        with pytest.raises(SystemExit, match=message):
            score(*flags, *more)


def test_the_logits_never_replace_a_text_that_starts_like_them(score, tmp_path):
    (tmp_path / "text").write_text("_logits_" + TEXT)
    with pytest.raises(SystemExit, match="being read"):
        score("--kl-divergence-base", tmp_path / "text")
