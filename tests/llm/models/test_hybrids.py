"""Qwen3.5, Qwen3-Next and Kimi-Linear: their logits in every layout, and what their plans do."""

from unittest.mock import Mock

import gguf
import ml_dtypes
import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.runtime import discovery
from ggpy.runtime.backend import Copy
from tests.backends.cuda import dry_run
from tests.formats.writers import Type, write_folder
from tests.llm import hybrids
from tests.llm.hybrid_logits import true_logits
from tests.llm.hybrids import CONFIGS, FULL, LAYOUTS, LINEAR
from tests.llm.tiny import TOKENS
from tests.measures import nmse

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def load(path, backend="numpy", precision="exact", **options):
    return llm.load(path, backend, precision=precision, fallback=False, **options)


def errors_of_each_feed(model, tokens, expected, cuts):
    """The NMSE at each position: whole, in uneven pieces, and token by token."""
    for pieces in ([tokens], np.split(tokens, cuts), np.split(tokens, len(tokens))):
        with model.sequence() as sequence:
            logits = np.concatenate([sequence.feed(piece, "all") for piece in pieces])
        yield [nmse(*pair) for pair in zip(logits, expected, strict=True)]


def assert_true_logits(model, config, weights):
    expected = true_logits(config, weights, TOKENS)
    for errors in errors_of_each_feed(model, np.array(TOKENS), expected, [1, 34, 35, 38, 39]):
        assert np.max(errors) < 1e-8


@pytest.mark.parametrize(("fuse", "precision"), [(True, "exact"), (True, "fast"), (False, "exact")])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_llama_cpps_at_every_position(shared, backend, name, fuse, precision):
    path = shared / "models" / "gguf" / f"{name}.gguf"
    reference = np.load(path.with_suffix(".npz"))
    model = load(path, backend, precision, fuse=fuse)
    for errors in errors_of_each_feed(
        model, reference["tokens"], reference["logits"], [3, 4, 93, 97]
    ):
        assert np.max(errors) < 1e-8 if precision == "exact" else np.median(errors) < 1e-4
    steps = model.plan().steps
    assert {step.backend for step in steps} == {backend}
    assert any(step.pattern for step in steps) == fuse


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_gguf_layouts_give_the_same_logits(tmp_path, backend, layout):
    architecture, *changes = LAYOUTS[layout]
    config, weights = hybrids.make(architecture)
    model = load(hybrids.write(tmp_path, config, weights, *changes), backend)
    assert_true_logits(model, config, weights)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *((architecture, {}) for architecture in CONFIGS),
        ("qwen35", {"layer_types": [FULL, LINEAR, LINEAR], "linear_num_key_heads": 6}),
        ("qwen35", {"linear_conv_kernel_dim": 1, "rms_norm_eps": 1e-2}),
        ("qwen3next", {"rope_parameters": CONFIGS["qwen3next"]["rope_parameters"] | YARN}),
        ("kimi-linear", {"q_lora_rank": 24, "rms_norm_eps": 1e-2, "first_k_dense_replace": 0}),
    ],
)
def test_bf16_safetensors_give_the_true_logits(tmp_path, architecture, changes):
    config, weights = hybrids.make(architecture, **changes)
    stored = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in weights.items()}
    model = load(write_folder(tmp_path, config, stored, shards=2))
    assert model.architecture == architecture
    assert_true_logits(model, config, weights)


def test_the_text_model_is_found_beside_vision_and_mtp_weights(tmp_path):
    config, weights = hybrids.make("qwen35moe", eos_token_id=7)
    stored = {name.replace("model.", "model.language_model."): x for name, x in weights.items()}
    for layer in range(3):
        stem = f"model.language_model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([stored.pop(f"{stem}.{at}.{part}_proj.weight") for at in range(6)])
            for part in ("gate", "up", "down")
        )
        stored |= {f"{stem}.gate_up_proj": np.hstack([gate, up]), f"{stem}.down_proj": down}
    stored |= dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones(4))
    model = load(
        write_folder(tmp_path, {"model_type": "qwen3_5_moe", "text_config": config}, stored)
    )
    assert_true_logits(model, config, weights)
    assert model._checkpoint.stop_tokens == {7}


@pytest.mark.parametrize("architecture", ["qwen35moe", "kimi-linear"])
def test_quantised_experts_and_latent_matrices_give_their_decoded_logits(
    tmp_path, backend, architecture
):
    def quantise(settings, tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 3:
                tensors[name] = (gguf.quantize(tensor, Type.Q4_0), Type.Q4_0)

    def decode(settings, tensors):
        tensors |= {n: gguf.dequantize(*x) for n, x in tensors.items() if isinstance(x, tuple)}

    source = hybrids.make(architecture)
    expected = load(hybrids.write(tmp_path, *source, quantise, decode)).logits(TOKENS)
    sequence = load(hybrids.write(tmp_path, *source, quantise), backend).sequence()
    logits = [sequence.feed(piece, "all") for piece in (TOKENS[:-1], TOKENS[-1:])]
    assert nmse(np.concatenate(logits), expected) < 1e-8


@pytest.mark.parametrize("architecture", ["qwen35moe", "kimi-linear"])
def test_sequences_in_a_batch_go_as_each_alone_even_in_a_slot_that_held_nan(
    tmp_path, backend, architecture
):
    config, weights = hybrids.make(architecture)
    model = load(hybrids.write(tmp_path, config, weights), backend)
    sequences = [model.sequence() for _ in range(3)]
    sequences[1].state = np.full_like(sequences[1].state, np.nan)
    assert np.isnan(sequences[1].feed(TOKENS)).all()
    sequences[1].close()
    sequences[1] = model.sequence()

    texts = [TOKENS[:38], TOKENS[7:12], TOKENS[20:24]]
    expected = [true_logits(config, weights, text) for text in texts]
    for sequence, text in zip(sequences, texts):
        for piece in [text[:-4]] * (len(text) > 4):
            sequence.feed(piece)
    for at, order in zip(range(-4, 0), [(0, 1, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0)]):
        logits = model.step({sequences[n]: texts[n][at] for n in order})
        assert all(nmse(logits[sequences[n]], expected[n][at]) < 1e-8 for n in order)


@pytest.mark.parametrize("architecture", ["qwen35moe", "kimi-linear"])
def test_a_step_copies_no_pool_fetches_no_ids_and_reads_only_chosen_experts(
    tmp_path, monkeypatch, backend, architecture
):
    device, tasks = discovery.backend(backend), []
    monkeypatch.setattr(device, "record_dims", lambda given, *_: tasks.extend(given) or Mock())
    model = load(hybrids.write(tmp_path, *hybrids.make(architecture)), backend)
    for tokens, sequences in [(1, 1), (1, 4), (64, 1)]:
        plan = model.plan(tokens, sequences)
        assert tasks and not any(isinstance(task, Copy) for task in tasks)
        assert not plan._general.schedule.graph.guards  # ids that the host would fetch and check
        reads = [
            (node, x.base) for step in plan.steps for node in step.span.nodes for x in node.inputs
        ]
        assert {node.op.name for node, x in reads if "_exps" in str(x.name)} == {"MUL_MAT_ID"}
        readers = {node.op.name for node, x in reads if "ssm_state" in str(x.name)}
        assert readers <= {"GATED_DELTA_NET", "NEW_STATE"} or tokens > 1
        projections = [x for node, x in reads if node.op.name == "MUL_MAT" and x.name]
        assert len(projections) == len(set(projections))


def test_the_convolutions_of_several_layers_store_their_inputs_together(tmp_path, tuned_backend):
    plan = load(hybrids.write(tmp_path, *hybrids.make("kimi-linear")), tuned_backend).plan()
    counts = [step.ops.count("SSM_CONV_STATE") for step in plan.steps]
    assert [count for count in counts if count] == [6]  # q, k and v, in two layers


@pytest.mark.parametrize("architecture", ["qwen35moe", "kimi-linear"])
def test_one_cuda_plan_serves_every_prompt(tmp_path, architecture):
    backend = dry_run.DryRun(dry_run.HOPPER)
    model = load(hybrids.write(tmp_path, *hybrids.make(architecture)), backend, "fast")
    assert not model.plan(tokens=128).has_fixed_shapes and backend.codes


def test_kimi_caches_one_latent_for_all_heads(tmp_path):
    plan = load(hybrids.write(tmp_path, *hybrids.make("kimi-linear"))).plan()
    (attention,) = (step.span.node for step in plan.steps if step.ops == ["PAGED_ATTN"])
    keys, values = attention.inputs[1:3]
    assert keys.base is values.base
    assert (keys.shape[2], keys.shape[3], values.shape[3]) == (1, 32 + 8, 32)


def test_kimis_expert_weights_are_not_scaled_up_from_nearly_nothing(tmp_path):
    """With scores near exp(-30), the clamp on their sum leaves only the shared experts."""
    config, weights = hybrids.make("kimi-linear", num_hidden_layers=1, first_k_dense_replace=0)
    weights["model.embed_tokens.weight"][:, 0] = 100
    weights["model.layers.0.block_sparse_moe.gate.weight"][:, 0] = -5
    weights["model.layers.0.post_attention_layernorm.weight"][0] = 1
    logits = load(write_folder(tmp_path, config, weights)).logits(TOKENS)
    assert nmse(logits, true_logits(config | {"routed_scaling_factor": 0}, weights, TOKENS)) < 1e-8
    assert nmse(logits, true_logits(config, weights, TOKENS)) > 1e-6


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("qwen35", "ssm.group_count", 4),
        ("qwen35", "ssm.inner_size", 48),
        ("qwen35", "nextn_predict_layers", 3),
        ("qwen35", "attention.recurrent_layers", [True]),
        ("qwen35moe", "expert_used_count", 7),
        ("qwen3next", "expert_group_count", 2),
        ("kimi-linear", "attention.head_count_kv", 1),
        ("kimi-linear", "expert_gating_func", 1),
        ("kimi-linear", "rope.dimension_count", 40),
    ],
)
def test_a_gguf_setting_that_cannot_hold_is_named(tmp_path, architecture, key, value):
    def change(settings, tensors):
        settings[key] = value

    with pytest.raises(gg.FileError, match=f"model.gguf: {architecture}.{key} is"):
        load(hybrids.write(tmp_path, *hybrids.make(architecture), change))


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("qwen35", {"linear_value_head_dim": 32}, "linear_value_head_dim is 32"),
        ("qwen35", {"layer_types": [LINEAR, "sliding_attention", FULL]}, "layer_types is"),
        ("qwen35", {"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ("qwen35", {"linear_conv_kernel_dim": 4}, r"conv1d.weight' has shape \(160, 1, 3\)"),
        ("qwen35", {"num_hidden_layers": 2**30}, "num_hidden_layers is"),
        ("qwen35moe", {"num_experts": 7}, "experts.6.gate_proj.weight' is missing"),
        ("qwen35moe", {"num_experts": 5}, r"experts.5.\w+.weight' has no place"),
        ("qwen3next", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3next", {"mlp_only_layers": [0]}, "mlp_only_layers is"),
        ("kimi-linear", {"num_expert_group": 2}, "num_expert_group is 2"),
        ("kimi-linear", {"v_head_dim": 8}, "kv_b_proj.weight' has shape"),
        ("kimi-linear", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "only at the start"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, architecture, changes, message):
    config, weights = hybrids.make(architecture)
    with pytest.raises(gg.FileError, match=message):
        load(write_folder(tmp_path, config | changes, weights))
