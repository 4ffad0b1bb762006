"""The flags of `ggpy perplexity`, and its loop over the chunks."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
from typer import Option

import ggpy as gg
from ggpy.wording import counted
from ggpy_tools import options
from ggpy_tools.perplexity import scores
from ggpy_tools.perplexity.scores import Divergence, Estimate
from ggpy_tools.progress import Progress

if TYPE_CHECKING:
    from ggpy import llm


class Base(NamedTuple):
    """What a model is compared with."""

    vocabulary: int
    predict: Callable[[int], Iterator[np.ndarray]]  # by a chunk's index
    floor: float = -math.inf


def perplexity(
    source: options.ModelOption,
    file: Annotated[Path | None, Option("-f", "--file", help="The text to score.")] = None,
    context: Annotated[int, Option("-c", "--ctx-size", min=4, help="Tokens in a chunk.")] = 512,
    limit: Annotated[int, Option("--chunks", min=-1, help="The most chunks; -1 is all.")] = -1,
    compare: Annotated[
        bool, Option("--kl-divergence", help="Compare with a base: by default, fused with unfused.")
    ] = False,
    logits_path: Annotated[
        Path | None,
        Option(
            "--kl-divergence-base",
            "--save-all-logits",
            help="Save the predictions here; with --kl-divergence, read the base's from here.",
        ),
    ] = None,
    base_source: Annotated[str | None, Option("--base-model", help="The base's model.")] = None,
    base_backend: Annotated[str | None, Option(help="The base's backend.")] = None,
    base_precision: Annotated[
        options.Precision | None, Option(help="The base's precision.")
    ] = None,
    base_fuse: Annotated[
        bool | None, Option("--base-fuse/--base-no-fuse", help="Whether the base fuses.")
    ] = None,
    tokenizer: options.TokenizerOption = None,
    backend: options.BackendOption = None,
    no_fuse: options.NoFuseOption = False,
    precision: options.PrecisionOption = options.Precision.FAST,
    threads: options.ThreadsOption = None,
    budget: options.BudgetOption = None,
    pin: options.PinOption = None,
    stages: options.StagesOption = None,
    address: options.RayOption = None,
) -> None:
    """Score a text as llama-perplexity does, and measure the KL divergence from a base."""
    from ggpy_tools.perplexity import logits_file

    differs = any(
        each is not None for each in (base_source, base_backend, base_precision, base_fuse)
    )
    saved = logits_file.Saved(logits_path) if compare and logits_path else None
    if saved and differs:
        raise gg.Error("the base is either a file, or what the --base flags say; give only one")
    if limit == 0:
        raise gg.Error("--chunks: expected 1 or more, or -1 for all")
    text = "" if saved else _read_text(file)
    context = saved.chunks.shape[1] if saved else context

    split = options.splitting(budget, pin, stages, address)
    with Progress() as progress, contextlib.ExitStack() as stack:
        with progress.doing(f"loading {source}"):
            model = options.load_model(
                source, backend, no_fuse, precision, threads, context, tokenizer, **split
            )
            start_token = model.tokenizer.start_token
            tokens = saved.chunks.ravel().tolist() if saved else _encode(model, file, text, context)
            chunks = scores.cut(tokens, context, limit)
            base = Base(saved.vocabulary, saved.predict, -logits_file.RANGE) if saved else None
            if differs or (compare and not saved):
                if base_fuse is None:
                    base_fuse = not no_fuse if differs else no_fuse
                other = options.load_model(
                    base_source or source,
                    base_backend or backend,
                    not base_fuse,
                    base_precision or precision,
                    threads,
                    context,
                    **({} if base_backend or stages else split),  # stages may hold every GPU
                )
                base = Base(
                    other.vocabulary, lambda i: scores.predict(other, chunks[i], start_token)
                )
        if base and base.vocabulary != model.vocabulary:
            raise gg.Error(f"the base has {base.vocabulary} tokens, the model {model.vocabulary}")
        save = None
        if logits_path and not saved:
            save = stack.enter_context(logits_file.saving(logits_path, chunks, model.vocabulary))
        print(f"scoring {counted(len(chunks), 'chunk')} of {context} tokens", file=sys.stderr)
        _score(model, chunks, base, save, progress)


def _score(
    model: "llm.Model",
    chunks: np.ndarray,
    base: Base | None,
    save: Callable[[np.ndarray], None] | None,
    progress: Progress,
) -> None:
    losses: list[float] = []
    divergence = Divergence()
    for index, chunk in enumerate(chunks):
        with progress.doing(f"chunk {index + 1} of {len(chunks)}"):
            rows = scores.predict(model, chunk, model.tokenizer.start_token)
            base_rows = base.predict(index) if base else iter(())
            for row, target in zip(rows, scores.targets(chunk)):
                losses.append(-row[target])
                if base:
                    divergence.add(row, next(base_rows), target, base.floor)
                if save:
                    save(row)
            del rows, base_rows  # frees their sequences for the next chunk
        print(f"[{index + 1}]{Estimate.of(losses).exp().mean:.4f}", flush=True)
    final = Estimate.of(losses).exp()
    print(f"Final estimate: PPL = {final.mean:.4f} +/- {final.error:.5f}")
    for line in divergence.lines(losses) if base else ():
        print(line)


def _read_text(file: Path | None) -> str:
    from ggpy.formats.files import read_text

    if file is None:
        raise gg.Error("give the text to score with -f FILE")
    if text := read_text(file).removesuffix("\n"):  # as llama.cpp does
        return text
    raise gg.FileError(f"{file}: the file is empty")


def _encode(model: "llm.Model", file: Path | None, text: str, context: int) -> list[int]:
    from ggpy.llm.arguments import check_tokens

    tokens = model.tokenizer.encode(text, parse_special=False)
    if len(tokens) < 2 * context:
        raise gg.FileError(
            f"{file}: the text has {len(tokens)} tokens, and two chunks need {2 * context}; "
            "give a longer text or a smaller -c"
        )
    check_tokens(set(tokens), model.vocabulary)
    return tokens
