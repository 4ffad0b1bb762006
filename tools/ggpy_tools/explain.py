"""`ggpy explain`: the plan behind a model's step."""

from typing import Annotated

from typer import Option

from ggpy_tools import options
from ggpy_tools.progress import Progress


def explain(
    source: options.ModelOption,
    tokens: Annotated[
        int, Option("-p", "--tokens", min=1, help="Tokens in the step; 1 is decoding.")
    ] = 1,
    sequences: Annotated[int, Option(min=1, help="Sequences in the step.")] = 1,
    backend: options.BackendOption = None,
    no_fuse: options.NoFuseOption = False,
    precision: options.PrecisionOption = options.Precision.FAST,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = 0,
) -> None:
    """Show what a step runs, what was fused, and why the rest was not."""
    with Progress() as progress:
        with progress.doing(f"loading {source}"):
            model = options.load_model(source, backend, no_fuse, precision, threads, context)
        with progress.doing("planning"):
            plan = model.plan(tokens, sequences)
    print(plan.explain())
