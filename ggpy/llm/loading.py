"""`llm.load`: opens a checkpoint, builds its network and gives it a runner."""

import os
from collections.abc import Iterator
from typing import Any

import ggpy as gg
from ggpy.llm import registry
from ggpy.llm.arguments import check_integer, check_options
from ggpy.llm.cache.pools import KV_DTYPES
from ggpy.llm.checkpoint.identity import mapped_files
from ggpy.llm.checkpoint.lora import Sources, check_sources
from ggpy.llm.checkpoint.pooling import BY_NAME, TYPE, is_pooled
from ggpy.llm.embedding import EmbeddingModel
from ggpy.llm.engine.placement import check_pins
from ggpy.llm.engine.runner import Runner
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import set_kv_dtype
from ggpy.llm.model import Model
from ggpy.llm.reading import open_checkpoint
from ggpy.llm.speculation.draft_model import ModelDrafter, check_vocabularies
from ggpy.llm.speculation.drafter import Drafter
from ggpy.llm.speculation.mtp import MtpDrafter
from ggpy.llm.speculation.ngram import NgramDrafter


def load(
    source: str | os.PathLike[str],
    backend: str | list[str] | None = None,
    *,
    context: int | None = None,
    sequences: int = 1,
    kv_dtype: str | None = None,
    prefix_cache: bool | int = True,
    stages: int | None = None,
    cluster: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] | Model | None = None,
    pooling: str | None = None,
    lora: Sources = None,
    **options: Any,
) -> Model:
    """Load a model from a file, a folder or a Hugging Face name.

    `context` caps a sequence's length. Where memory is short, room is kept for `sequences` of that
    length. `kv_dtype` is the caches' type: "f16", "f32" or "q8_0". `prefix_cache`
    may be False, or the most bytes that it should take. `tokenizer` names a
    tokenizer's file, its folder or its Hugging Face model, to use in place of the model's own.
    `draft` turns speculative decoding on: "ngram", "mtp", or a smaller model, loaded or not.
    `lora` is an adapter's PEFT folder or GGUF file, a list of them, or a dict of their scales.
    `pooling` is "mean", "cls" or "last", for `embed`; by default, what the model's files name.
    With `stages`, the layers are split among that many workers of a Ray `cluster`, named as
    "host:port", or else started here. The rest goes to `gg.compile`.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise gg.FileError(f"load: expected a path or a Hugging Face name, got {source!r}")
    if context is not None:
        context = check_integer("context", context, least=1)
    sequences = check_integer("sequences", sequences, least=1)
    if kv_dtype is not None and (not isinstance(kv_dtype, str) or kv_dtype not in KV_DTYPES):
        raise gg.Error(
            f"kv_dtype: expected None or one of {', '.join(KV_DTYPES)}; got {kv_dtype!r}"
        )
    prefix_bytes = check_integer("prefix_cache", prefix_cache, least=0)
    if draft is not None and (not isinstance(draft, str | os.PathLike | Model) or draft == ""):
        raise gg.Error(f'draft: expected None, "ngram", "mtp", a path or a Model; got {draft!r}')
    if pooling is not None and (not isinstance(pooling, str) or pooling not in BY_NAME):
        raise gg.Error(f"pooling: expected None or one of {', '.join(BY_NAME)}; got {pooling!r}")
    adapters = check_sources(lora)
    check_options("load", options, load, gg.compile)
    # Every plan reads these again.
    options = {name: list(x) if isinstance(x, Iterator) else x for name, x in options.items()}
    options["backend"] = backend
    if draft == "mtp" and stages is not None:
        raise gg.Error('load: draft="mtp" does not work with stages')
    if stages is None:
        if cluster is not None:
            raise gg.Error("load: a cluster needs stages=, the number of workers to use there")
        gg.compile([], **options)  # a wrong option should fail now, not after a download
    else:
        stages = check_integer("stages", stages, least=1)
        _check_remote_options(options)

    checkpoint, build = open_checkpoint(source, adapters)
    if pooling is not None:
        checkpoint = checkpoint.with_settings({TYPE: BY_NAME[pooling]})
    weights = checkpoint.with_mtp() if draft == "mtp" else checkpoint
    loader = Loader(weights, options.get("precision") == "exact", draft == "mtp", context)
    network = build(loader)
    loader.finish()
    if is_pooled(checkpoint.settings):
        if (draft, stages, kv_dtype) != (None, None, None):
            raise gg.Error("load: an embedding model takes no draft, stages or kv_dtype")
        if network.hidden is None or not all(pool.per_token for pool in loader.pools):
            raise checkpoint.settings.error(TYPE, "ggpy embeds only with built-in attention models")
        return EmbeddingModel(checkpoint, network, context, tokenizer, options)
    if draft == "mtp" and not network.mtp:
        raise gg.FileError(
            f'{source}: draft="mtp" needs a multi-token prediction head, and this model '
            "has none; only some architectures have it, and many GGUF files leave it out"
        )
    set_kv_dtype(network, loader.pools, kv_dtype)
    check_pins(options.get("pin") or (), network, loader.pools)
    if stages is None:
        runner = Runner(network, loader.pools, loader.consts, context, sequences, options)
        runner.files = mapped_files(weights)
    else:
        from ggpy.llm.distributed.cluster import LOCAL
        from ggpy.llm.distributed.driver import StagedRunner
        from ggpy.llm.distributed.stage import LoadSpec, fingerprint

        path = os.path.expanduser(source)
        path = os.path.abspath(path) if os.path.exists(path) else path
        identity = (checkpoint.architecture, build, fingerprint(checkpoint))
        is_registered = checkpoint.architecture in registry.registered
        spec = LoadSpec(
            path, *identity, context, sequences, options, kv_dtype, is_registered, adapters
        )
        address = LOCAL if cluster is None else cluster
        runner = StagedRunner(network, loader.pools, spec, stages, address)
    runner.cache.prefix_bytes = runner.usual_prefix_bytes if prefix_cache is True else prefix_bytes
    model = Model(checkpoint, runner, tokenizer)
    if draft is not None:
        shared: dict[str, Any] = {
            x: options[x] for x in ("backend", "threads", "precision") if x in options
        }
        shared |= {"context": context, "kv_dtype": kv_dtype}
        model._loop.use_drafts(_drafter(model, draft, shared))
    return model


def _drafter(
    model: Model, draft: str | os.PathLike[str] | Model, options: dict[str, Any]
) -> Drafter:
    if draft == "ngram":
        return NgramDrafter()
    if draft == "mtp":
        assert model._runner.network.mtp
        return MtpDrafter(model._runner, model._runner.network.mtp)
    if not isinstance(draft, Model):
        try:
            draft = load(draft, prefix_cache=False, **options)
        except gg.FileError as error:
            raise gg.FileError(f'draft: expected "ngram", "mtp" or a model; {error}') from None
    check_vocabularies(model, draft)
    return ModelDrafter(draft, draft._runner.is_recurrent, model.vocabulary)


def _check_remote_options(options: dict[str, Any]) -> None:
    """The workers check the devices, which this machine may lack."""
    named = options["backend"]
    names = [] if named is None else named if isinstance(named, list | tuple) else [named]
    if not all(isinstance(name, str) for name in names):
        raise gg.BackendError(f"load: stages take their backends by name; got {named!r}")
    devices: dict[str, Any] = {"backend": "numpy", "budgets": None, "pin": None, "form": None}
    gg.compile([], **(options | devices))
