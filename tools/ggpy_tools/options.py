"""The options that the commands share, and the model that they describe."""

import enum
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from ggpy import llm


class Precision(enum.StrEnum):
    FAST = "fast"
    EXACT = "exact"


ModelOption = Annotated[
    str, Option("-m", "--model", help="A GGUF or rwkv.cpp file, a folder, or a Hugging Face name.")
]
TokenizerOption = Annotated[
    str | None,
    Option(help="A tokenizer.json, RWKV vocabulary or GGUF file, a folder or a Hugging Face name."),
]
BackendOption = Annotated[
    str | None, Option("-b", "--backend", help="One of `ggpy devices`. By default, the best.")
]
NoFuseOption = Annotated[bool, Option("--no-fuse", help="Run one step for each op.")]
PrecisionOption = Annotated[Precision, Option(help="exact rounds nothing below F32.")]
ThreadsOption = Annotated[int | None, Option("-t", "--threads", min=1, help="CPU threads.")]
ContextOption = Annotated[
    int, Option("-c", "--ctx-size", min=0, help="The longest sequence; 0 is the model's own.")
]
SystemOption = Annotated[str | None, Option("--system-prompt", help="A system message.")]
RawOption = Annotated[bool, Option("--raw", help="Skip the chat template.")]
PredictOption = Annotated[
    int, Option("-n", "--n-predict", min=-1, help="The most tokens to write; -1 is no limit.")
]
TemperatureOption = Annotated[float, Option("--temp", help="0 takes the likeliest token.")]
TopKOption = Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")]
TopPOption = Annotated[float, Option(help="Keep this much probability.")]
MinPOption = Annotated[float, Option(help="Drop tokens below this share of the best.")]
SeedOption = Annotated[int, Option("-s", "--seed", min=-1, help="-1 is a random seed.")]


def load_model(
    source: str,
    backend: str | None,
    no_fuse: bool,
    precision: Precision,
    threads: int | None,
    context: int,
    tokenizer: str | None = None,
) -> "llm.Model":
    from ggpy import llm

    return llm.load(
        source,
        backend,
        context=context or None,
        tokenizer=tokenizer,
        fuse=not no_fuse,
        precision=precision.value,
        threads=threads,
    )
