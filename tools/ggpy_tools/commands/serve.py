"""`ggpy serve`: OpenAI's and Anthropic's APIs for one model."""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

import ggpy as gg
from ggpy_tools.commands import options
from ggpy_tools.console import collector, inputs
from ggpy_tools.console.progress import Progress
from ggpy_tools.console.signals import restoring_handlers
from ggpy_tools.console.terminal import say
from ggpy_tools.server.settings import Access, Settings

if TYPE_CHECKING:
    from ggpy import llm
    from ggpy_tools.server.replicas import Replicas

_LIBRARIES = ("fastapi", "prometheus_client", "uvicorn")
_SWITCH_SECONDS = 0.0005
"""A step may wait so long for the GIL after each call to a driver. Python's own is 5 ms."""


class Pooling(enum.StrEnum):
    MEAN = "mean"
    CLS = "cls"
    LAST = "last"


@dataclasses.dataclass(frozen=True)
class AccessFlags:
    host: Annotated[str, Option(help="Any address but loopback needs a key.")] = "127.0.0.1"
    api_key: Annotated[
        list[str] | None,
        Option(
            envvar="GGPY_API_KEY", help="A key that clients must give, or several, with commas."
        ),
    ] = None
    api_key_file: Annotated[Path | None, Option(help="A file with a key on each line.")] = None
    cors_origins: Annotated[
        list[str] | None, Option(help="Web pages that may use it, as in http://localhost:3000.")
    ] = None
    allowed_hosts: Annotated[
        list[str] | None, Option(help="More names that it answers to on loopback, as for a proxy.")
    ] = None

    def access(self) -> Access:
        lines = inputs.read_prompt(self.api_key_file).splitlines() if self.api_key_file else []
        keys = _listed([*(self.api_key or ()), *(x for x in lines if not x.startswith("#"))])
        if not keys and (self.api_key or self.api_key_file):
            raise BadParameter("--api-key: expected a key that is not empty")
        origins = tuple(x.rstrip("/") for x in _listed(self.cors_origins))
        return Access(self.host, keys, origins, tuple(map(str.lower, _listed(self.allowed_hosts))))


def serve(
    source: options.ModelOption,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8080,
    *,
    access_flags: AccessFlags,
    alias: Annotated[
        str | None, Option("-a", "--alias", help="The model's name in the API.")
    ] = None,
    parallel: Annotated[
        int | None,
        Option("-np", "--parallel", min=1, help="Replies at once: 256 on a GPU, 32 on the CPU."),
    ] = None,
    queue: Annotated[int, Option(min=0, help="Replies that may wait; more get a 429.")] = 256,
    predict: options.PredictOption = -1,
    grace: Annotated[int, Option(min=0, help="Seconds for replies to finish after SIGTERM.")] = 600,
    workers: Annotated[int | None, Option(min=1, help="Replicas of the model, on Ray.")] = None,
    pooling: Annotated[
        Pooling | None, Option(help="Serve embeddings, pooled so. By default, as the model says.")
    ] = None,
    defaults: options.SamplingFlags,
    flags: options.ModelFlags,
    drafts: options.DraftFlags,
    prefix_cache: options.PrefixCacheFlags,
    context: options.ContextOption = 0,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise gg.Error('serve needs its extra: pip install ".[serve]" in ggpy\'s folder')
    from ggpy_tools.server import listening
    from ggpy_tools.server.app import application, engine_for

    if workers and flags.stages:
        raise BadParameter("--workers and --stages cannot be used together")
    name = alias or (Path(source).resolve().name if Path(source).exists() else source)
    most = None if predict < 0 else predict
    settings = Settings(name, parallel, queue, most, defaults.sampling(), defaults.variables())
    loading = {
        "tokenizer": defaults.tokenizer,
        "draft": drafts.draft(),
        "prefix_cache": prefix_cache.limit(),
        "pooling": pooling and pooling.value,
    }
    access = access_flags.access()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listening.bind(access, port))
        app: Any
        # Ray sets handlers of its own.
        with restoring_handlers(), Progress() as progress, progress.doing(f"loading {source}"):
            if workers or (flags.address and not flags.stages):
                app = _replicas(source, context, flags, loading, workers, settings)
                stack.callback(app.close)
            else:
                engine = engine_for(_load(source, context, flags, loading), settings)
                app = application(stack.enter_context(contextlib.closing(engine)))
        say(f"serving {name} at {listening.url_of(listener)}")
        listening.http_server(app, access, grace).run([listener])


def _load(
    source: str, context: int, flags: options.ModelFlags, loading: dict[str, Any]
) -> "llm.Model":
    """With a first reply, so that a model that cannot run fails now, and its plans are built."""
    from ggpy.llm.embedding import EmbeddingModel

    model = flags.load(source, context, **loading)
    if not isinstance(model, EmbeddingModel):
        "".join(model.generate([0, 0], 3, temperature=0))
    elif model.is_cross_encoder:
        model.rerank("a", ["a"])
    else:
        model.embed(["a"])
    collector.relax()
    sys.setswitchinterval(_SWITCH_SECONDS)
    return model


def _replicas(
    source: str,
    context: int,
    flags: options.ModelFlags,
    loading: dict[str, Any],
    workers: int | None,
    settings: Settings,
) -> "Replicas":
    from ggpy.llm.distributed import cluster
    from ggpy_cpu.runtime.cores import physical_cores
    from ggpy_tools.batch.workers import absolute, living_nodes, share_out
    from ggpy_tools.server.replicas import Replicas

    ray = cluster.connect(flags.address or cluster.LOCAL)
    shares = share_out(living_nodes(ray), workers, flags)
    threads = flags.threads or min(shares.cpus, physical_cores())
    flags = dataclasses.replace(
        flags, address=None, threads=threads, lora=list(map(absolute, flags.lora or ()))
    )
    paths = {x: absolute(loading[x]) for x in ("tokenizer", "draft") if loading[x]}
    loading = loading | paths
    return Replicas(
        ray, shares, functools.partial(_load, absolute(source), context, flags, loading), settings
    )


def _listed(flags: list[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, (x.strip() for flag in flags or () for x in flag.split(","))))
