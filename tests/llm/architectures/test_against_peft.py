"""Adapters that PEFT itself made and ran, on a folder and on its GGUF."""

import pytest

from ggpy import llm
from ggpy.llm import reading, registry
from ggpy.llm.convert.conversion import convert
from tests.formats.writers import write_folder
from tests.llm import hybrids
from tests.llm.architectures import folders
from tests.llm.architectures.cases import CASES

pytestmark = pytest.mark.peer

NAMES = "mistral mistral-vision qwen2 qwen3 qwen3moe-dense-layer phi3 gemma3 gemma3-scalar"
NAMES += " gemma3-vision gemma4 gemma4-moe gpt-oss gpt2 lfm2 lfm2-moe mamba2 nemotron-h"
NAMES += " nemotron-h-moe deepseek-v3 deepseek-moonlight"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*_pattern keys did not match")
@pytest.mark.parametrize("name", [*NAMES.split(), "qwen35", "qwen35moe", "qwen3next"])
def test_an_adapter_gives_the_logits_of_peft(tmp_path, name):
    import peft
    import torch
    import transformers

    from tests.llm.architectures import record

    if name in CASES:
        folder = folders.write(tmp_path / "model", name)
        model = record.peer(CASES[name].config, folders.stored(name)[0], tmp_path / "peer")
    else:
        folder = write_folder(tmp_path / "model", *hybrids.make(name))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()
    modules = registry.built_in()[reading.read(folder).architecture].lora_modules.values()
    before = record.logits_of(model)
    torch.manual_seed(0)
    targets = [x for x, _ in model.named_modules() if x.endswith(tuple(modules))]
    options = {"rank_pattern": {"o_proj": 2}, "alpha_pattern": {"v_proj": 3}, "lora_alpha": 2}
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = record.logits_of(adapted)
    assert folders.worst_error(before, expected) > 1e-3
    for source in (folder, convert(folder, tmp_path, "f32")):
        ours = llm.load(source, "numpy", lora=tmp_path / "adapter", precision="exact")
        assert folders.worst_error(ours.logits(folders.TOKENS), expected) < 1e-8
