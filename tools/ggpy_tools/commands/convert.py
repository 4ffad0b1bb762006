"""`ggpy convert`: write a model as GGUF."""

import enum
import sys
from typing import Annotated

from typer import Argument, Option

import ggpy as gg
from ggpy_tools.commands import options
from ggpy_tools.console.progress import Progress


class OutType(enum.StrEnum):
    AUTO = "auto"
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    Q8_0 = "q8_0"
    TQ1_0 = "tq1_0"
    TQ2_0 = "tq2_0"


def convert(
    model: Annotated[
        str | None, Argument(help="A file, a folder, or a Hugging Face name.", show_default=False)
    ] = None,
    named: Annotated[str | None, Option("-m", "--model", help="The same, as a flag.")] = None,
    outfile: Annotated[
        str | None, Option("-o", "--outfile", help="By default, NAME-{ftype}.gguf here.")
    ] = None,
    outtype: Annotated[
        OutType, Option(case_sensitive=False, help="auto is 16 bits, or as already quantised.")
    ] = OutType.AUTO,
    tokenizer: options.TokenizerOption = None,
    # Every command takes these two, so that scripts can pass them to any.
    backend: Annotated[str | None, Option("-b", "--backend", hidden=True)] = None,
    no_fuse: Annotated[bool, Option("--no-fuse", hidden=True)] = False,
) -> None:
    """Write a model, with its tokenizer and chat template, as a GGUF file for llama.cpp."""
    from ggpy.llm.convert import conversion

    source = model or named
    if not source or (model and named):
        raise gg.Error("name one model to convert, as in `ggpy convert MODEL -o OUT.gguf`")
    with Progress() as progress, progress.doing(f"converting {source}"):
        path = conversion.convert(source, outfile, outtype.value, tokenizer, progress.advance)
    print(f"wrote {path.stat().st_size / 2**20:.1f} MiB", file=sys.stderr)
    print(path)
