"""Each RWKV version against rwkv.cpp, llama.cpp and float64 NumPy."""

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.formats import encodings
from ggpy.llm import reading
from ggpy_tools import cli
from tests.formats.pth_writer import write_pth
from tests.formats.writers import write_gguf
from tests.llm import tiny_rwkv
from tests.llm.tiny import TOKENS
from tests.measures import nmse


def load(path, backend="numpy", **options):
    return llm.load(path, backend, precision="exact", fallback=False, **options)


@pytest.mark.parametrize(
    ("name", "kind", "limit"),
    [
        ("4v0-660K", "FP16", 5e-3),
        ("5v1-730K", "FP16", 5e-3),
        ("5v2-730K", "FP32", 4e-6),
        ("5v2-730K", "Q5_1", 4e-3),
        ("6v0-3m", "Q5_1", 2e-6),
        ("7v0-834K", "FP16", 5e-3),
    ],
)
def test_rwkv_cpp_files_give_their_expected_logits(shared, backend, name, kind, limit):
    folder = shared / "models" / "rwkv.cpp"
    model = load(folder / f"tiny-rwkv-{name}-{kind}.bin", backend)
    logits = model.sequence().feed(model.tokenizer.encode('"in'))
    expected = np.fromfile(folder / f"expected-logits-{name}.bin", np.float32)
    assert (nmse(logits, expected) if kind == "Q5_1" else np.abs(logits - expected).max()) < limit
    assert {step.backend for step in model.plan(tokens=3).steps} == {backend}


def test_the_trained_model_writes_english_through_the_command(shared, need, capsys):
    path = shared / "models" / "rwkv.cpp" / "tiny-rwkv-5v2-730K-FP32.bin"
    with pytest.raises(SystemExit):
        cli.main(["run", "-m", str(path), "-b", need("cpu"), "-p", "The ", "-n", "60", "--temp=0"])
    assert {"the", "following", "sentence", "is"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("version", ["4", "5.1", "5.2", "6"])
def test_a_checkpoint_gives_the_logits_of_its_formulas(tmp_path, backend, version):
    weights = tiny_rwkv.checkpoint(version)
    sequence = load(write_pth(tmp_path / "a.pth", weights), backend).sequence()
    logits = [sequence.feed(part, "all") for part in (TOKENS[:3], TOKENS[3:7])]
    logits += [sequence.feed([token]) for token in TOKENS[7:12]]
    assert nmse(np.vstack(logits), tiny_rwkv.logits(version, weights, TOKENS[:12])) < 1e-8


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("version", ["5.1", "5.2", "6"])
def test_the_number_of_heads_comes_from_the_shapes(tmp_path, version, heads):
    weights = tiny_rwkv.checkpoint(version, heads)
    logits = load(write_pth(tmp_path / "a.pth", weights)).logits(TOKENS[:4])
    assert nmse(logits, tiny_rwkv.logits(version, weights, TOKENS[:4], heads)) < 1e-8


def test_rwkv6_with_separate_mixes_gives_the_logits_of_llama_cpp(tmp_path, shared, backend):
    path = shared / "models" / "gguf" / "rwkv6.gguf"
    checkpoint, reference = reading.read(path), np.load(path.with_suffix(".npz"))
    tensors = {name: encodings.float_view(x) for name, x in checkpoint.tensors.items()}
    for name in [name for name in tensors if "lerp_fused" in name]:
        for letter, mix in zip("wkvrg", tensors.pop(name), strict=True):
            tensors[name.replace("fused", letter)] = mix
    values = checkpoint.settings.values.items()
    settings = {key.removeprefix("rwkv6."): x for key, x in values if key.startswith("rwkv6.")}
    sequence = load(write_gguf(tmp_path / "a.gguf", "rwkv6", settings, tensors), backend).sequence()
    logits = [
        sequence.feed(reference["tokens"][:4], "all"),
        sequence.feed(reference["tokens"][4:5]),
    ]
    assert nmse(np.vstack(logits), reference["logits"][:5]) < 1e-8


def test_the_flat_state_has_the_order_of_rwkv_cpp(tmp_path):
    """For each layer: the input of the channel mix, that of the time mix, and the recurrence's."""
    weights = tiny_rwkv.checkpoint("4")
    for value, name in enumerate(["0.ln2", "0.ln1", "1.ln2", "1.ln1"], 1):
        weights[f"blocks.{name}.weight"][:], weights[f"blocks.{name}.bias"][:] = 0, value
    sequence = load(write_pth(tmp_path / "a.pth", weights)).sequence()
    sequence.feed([1], logits=False)
    state = sequence.state.reshape(2, 5, tiny_rwkv.WIDTH)
    assert (state[:, :2].reshape(4, -1).T == [1, 2, 3, 4]).all()
    for row, name in [(2, "value"), (4, "key")]:
        mixed = 2 * weights[f"blocks.0.att.time_mix_{name[0]}"].ravel()
        assert nmse(state[0, row], weights[f"blocks.0.att.{name}.weight"] @ mixed) < 1e-10
    assert (state[:, 3] == 1).all()


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("blocks.1.att.time_maa_k", None, "'blk.1.time_mix_lerp_k.weight' is missing"),
        (
            "blocks.1.att.time_maa_k",
            (1, 1, 32),
            r"'blocks.1.att.time_maa_k' has shape \(1, 1, 32\)",
        ),
        ("blocks.0.att.time_faaaa", (3, 32), "'blocks.0.att.time_faaaa' does not fit the width"),
        ("blocks.0.att.time_state", (2, 32, 32), "'blocks.0.att.time_state' has no place"),
    ],
)
def test_a_parameter_that_does_not_fit_is_named(tmp_path, name, shape, message):
    weights = tiny_rwkv.checkpoint("6")
    weights.pop(name, None)
    if shape is not None:
        weights[name] = np.zeros(shape, np.float32)
    with pytest.raises(gg.FileError, match=message):
        load(write_pth(tmp_path / "a.pth", weights))
