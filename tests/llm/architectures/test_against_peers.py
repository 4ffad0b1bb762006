"""The cases against transformers, the libllama in GGPY_GGML_LIB, and llama.cpp's converter, whose
source tree GGPY_LLAMA_SOURCE names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ggpy import llm
from ggpy.llm.convert.conversion import convert
from tests.llm import libllama
from tests.llm.architectures import folders
from tests.llm.architectures.cases import CASES, VOCABULARY
from tests.llm.architectures.folders import COLUMNS, TOKENS, worst_error
from tests.llm.architectures.test_logits import load
from tests.llm.models.test_against_transformers import transformers as transformers

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("name", CASES)
def test_what_transformers_saves_has_all_its_logits(transformers, tmp_path, name):
    from tests.llm.architectures import record

    shapes, stored = folders.stored(name)
    peer = record.peer(CASES[name].config, shapes, tmp_path / "source")
    expected = record.logits_of(peer)
    assert worst_error(stored, expected[:, COLUMNS]) < 1e-9
    assert worst_error(folders.stepwise(name), record.stepwise(peer)[:, COLUMNS]) < 1e-9
    peer.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    assert worst_error(load(tmp_path / "saved").logits(TOKENS), expected) < 1e-8


@pytest.mark.parametrize("name", [x for x, case in CASES.items() if not case.llama_cpp_lacks])
def test_llama_cpp_finds_the_logits_in_our_file(tmp_path, name):
    library = Path(os.environ.get("GGPY_GGML_LIB", ""))
    if not (library / "libllama.so").exists():
        pytest.skip("no libllama; set GGPY_GGML_LIB to the folder that holds libllama.so")
    path = convert(folders.write(tmp_path / "model", name), tmp_path, "f32")
    context = 256 if name == "phi3-short" else 512  # by which it chooses LongRoPE's factors
    logits = libllama.logits(library, path, TOKENS, context)
    has_gelu = "gemma" in name or name == "gpt2"  # which ggml's CPU backend looks up in F16
    assert worst_error(logits[:, COLUMNS], folders.stored(name)[1]) < (1e-4 if has_gelu else 1e-8)


@pytest.fixture(scope="module")
def converted(transformers, tmp_path_factory):
    source, root = Path(os.environ.get("GGPY_LLAMA_SOURCE", "")), tmp_path_factory.mktemp("llama")
    if not (source / "convert_hf_to_gguf.py").exists():
        pytest.skip("no converter; set GGPY_LLAMA_SOURCE to llama.cpp's source tree")
    tokens = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
    for name in CASES:  # Gemma's converter counts the tokens
        (folders.write(root / name, name) / "tokenizer.json").write_text(json.dumps(tokens))
    script = Path(__file__).with_name("converter.py")
    subprocess.run([sys.executable, script, source, *root.iterdir()], check=True)
    return root


@pytest.mark.parametrize("name", [x for x, case in CASES.items() if not case.converter_lacks])
def test_we_find_the_logits_in_llama_cpps_file(converted, name):
    error = converted / name / "model.error"
    assert not error.exists(), error.read_text()
    logits = load(converted / name / "model.gguf").logits(TOKENS)
    assert worst_error(logits[:, COLUMNS], folders.stored(name)[1]) < 1e-8


def test_gpt2_has_the_tokens_and_the_perplexity_of_transformers(transformers):
    import torch

    name, text = (
        "openai-community/gpt2",
        Path(__file__).parents[3].joinpath("README.md").read_text(),
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"][:1024]
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    with torch.no_grad():
        expected = peer(torch.tensor([ids]), labels=torch.tensor([ids])).loss.exp().item()
    model = llm.load(name, "cpu", precision="exact")
    assert model.tokenizer.encode(text)[:1024] == ids
    logits = torch.tensor(model.logits(ids)[:-1])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]))
    print(f"{len(ids)} tokens: {np.exp(loss.item()):.5f}, and transformers {expected:.5f}")
    assert np.exp(loss.item()) == pytest.approx(expected, rel=1e-5)
