"""Safetensors models, tokenizers and templates agree with transformers."""

import numpy as np
import pytest

from ggpy import llm
from tests.llm.tiny import TOKENS
from tests.measures import nmse

pytestmark = pytest.mark.peer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France? Answer in a sentence. 🦙"}]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def true_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.fixture(scope="module")
def smol(transformers):
    """The prompt's tokens, the greedy reply's, the reply's text, and the logits of both."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    reply = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, len(prompt) :].tolist()
    text = tokenizer.decode(reply, skip_special_tokens=True)
    return prompt, reply, text, true_logits(model, prompt + reply)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_smollm2_has_the_same_tokens_logits_and_reply(smol, backend, precision):
    prompt, reply, text, expected = smol
    model = llm.load(SMOL, backend, precision=precision, fallback=False)
    assert model.tokenizer.encode_chat(CHAT) == prompt
    errors = [nmse(*pair) for pair in zip(model.logits(prompt + reply), expected)]
    if precision == "exact":
        assert np.max(errors) < 1e-8
        assert "".join(model.generate(CHAT, max_tokens=24, temperature=0)) == text
    else:
        assert np.median(errors) < 1e-4


@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": True, "num_key_value_heads": 1},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}},
        {"rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 64, **LLAMA3}},
    ],
    ids=["tied", "biased", "linear", "llama3"],
)
def test_random_llama_variants_have_the_same_logits(transformers, tmp_path, backend, variant):
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes, **variant)
    peer = transformers.LlamaForCausalLM(config).eval()
    for name, weight in peer.named_parameters():
        weight.data.normal_(float("norm" in name), 0.125)
    peer.save_pretrained(tmp_path, max_shard_size="100KB")
    model = llm.load(tmp_path, backend, precision="exact", fallback=False)
    assert nmse(model.logits(TOKENS), true_logits(peer, TOKENS)) < 1e-8
