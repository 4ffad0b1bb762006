"""A verify step and its commit give the logits that tokens fed one by one give."""

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.engine.verify import VerifyStep
from ggpy.runtime.budget import NoRoomError
from tests.formats.pth_writer import write_pth
from tests.formats.writers import write_gguf
from tests.llm import tiny, tiny_rwkv
from tests.llm.engine.test_placement import Metered
from tests.llm.engine.test_ragged import sized
from tests.llm.speculation.verifying import check_drafts
from tests.measures import nmse


def load(path, backend="numpy", **options):
    return llm.load(path, backend, precision="exact", fuse=backend != "numpy", **options)


@pytest.mark.parametrize("name", ["llama", "rwkv7", "qwen35moe", "kimi-linear"])
def test_only_accepted_tokens_count(shared, tuned_backend, name):
    path = shared / "models" / "gguf" / f"{name}.gguf"
    model = load(path, tuned_backend, fallback=False)
    check_drafts(model, path)
    for step in model._runner._steps.values():
        for plan in step.prepare_commit([1]) if step.kind.verifies else ():
            ops = {op for span in plan.steps for op in span.ops}
            assert not ops & {"MUL_MAT", "STORE"} and not plan.has_fixed_shapes


@pytest.mark.parametrize("version", ["4", "5.2", "6"])
def test_so_it_is_with_earlier_rwkv_versions(tmp_path, version):
    path = write_pth(tmp_path / "a.pth", tiny_rwkv.checkpoint(version))
    check_drafts(load(path), path)


def test_and_with_a_quantised_cache(tmp_path):
    path, _ = tiny.write(tmp_path, "llama")
    check_drafts(load(path, kv_dtype="q8_0"), path, kv_dtype="q8_0")


def test_pools_stay_on_their_devices(tmp_path):
    path, card = tiny.write(tmp_path, "rwkv7")[0], Metered()
    model = load(path, [card, "numpy"], budgets={card: 520_000}, context=48, sequences=2)
    model.sequence().feed([1])
    states = [own[0] for own in model._runner.states.values()]
    holders = [state.holder for state in states]
    step, _ = model._runner.schedule_verify([0], [3], on_device=False)
    assert [state.holder for state in states] == holders and len(set(holders)) == 2
    assert len(step.prepare_commit([1])) == 2
    check_drafts(model, path)


def test_stages_commit_their_own_pools(shared, ray_cluster):
    path = shared / "models" / "gguf" / "qwen35.gguf"
    check_drafts(load(path, stages=2, cluster=ray_cluster), path, alone=False)


def write_own(tmp_path, monkeypatch, identity, hides_an_input=False):
    def build(file):
        table, taps = file.matrix("table", 256, 8), file.matrix("taps", 3, 8)
        before, earlier = file.state("before", 8), file.state("earlier", 2, 8)
        memory = file.state("memory", 1, 8, 8)

        def layer(x, batch):
            x = x + batch.previous(before, identity(x))
            k = gg.tanh(batch.convolve(earlier, x, taps) * x)[:, :, None]
            v = gg.mul_mat(table[:8], x)[:, :, None]

            def rule(k, given, *rest, **options):
                return gg.gated_linear_attn(k, v if hides_an_input else given, *rest, **options)

            return batch.recur(memory, rule, k, v, k, gg.sigmoid(k))[:, :, 0]

        head = lambda x: gg.mul_mat(table, x)  # noqa: E731
        return llm.Network(256, lambda tokens: gg.get_rows(table, tokens), [layer], head)

    monkeypatch.setitem(llm.registry.registered, "own", build)
    values = np.random.default_rng(0).normal(size=(259, 8)).astype(np.float32)
    return write_gguf(tmp_path / "a", "own", {}, {"table": values[3:], "taps": values[:3]})


@pytest.mark.parametrize("identity", [lambda x: x, sized])
def test_a_registered_architecture_needs_no_more_code(tmp_path, monkeypatch, identity):
    path = write_own(tmp_path, monkeypatch, identity)
    check_drafts(load(path), path)


def test_a_recurrence_that_hides_an_input_is_refused(tmp_path, monkeypatch):
    model = load(write_own(tmp_path, monkeypatch, lambda x: x, hides_an_input=True))
    with pytest.raises(gg.Error, match="as inputs of `Batch"):
        model._runner.schedule_verify([0], [3], on_device=False)


def test_a_commit_without_room_keeps_no_token(tmp_path, monkeypatch):
    path, true_logits = tiny.write(tmp_path, "rwkv7")
    model = load(path)
    runner, sequence = model._runner, model.sequence()
    slots = [sequence._data.slot]
    step = runner.schedule_verify([0], [3], on_device=False)
    runner.run(step, slots, [0], [1, 2, 3])

    def refuse(*_):
        raise NoRoomError("full")

    monkeypatch.setattr(VerifyStep, "prepare_commit", refuse)
    with pytest.raises(NoRoomError):
        runner.commit(step, slots, [0], [2])
    assert nmse(sequence.feed([5]), true_logits([5])[0]) < 1e-8
