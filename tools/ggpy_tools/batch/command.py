"""The flags of `ggpy batch`, and the course of a job."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import ggpy as gg
from ggpy.wording import counted
from ggpy_tools import options
from ggpy_tools.batch.job import Job, Result, Setup
from ggpy_tools.progress import Progress
from ggpy_tools.quoting import for_terminal

SOME_ROWS_BAD = 3  # the exit status


def batch(
    source: options.ModelOption,
    file: Annotated[Path, Option("-f", "--file", help="The rows, as JSON Lines or Parquet.")],
    target: Annotated[
        Path | None,
        Option("-o", "--output", help="A .jsonl or .parquet file. With one, a job can go on."),
    ] = None,
    score: Annotated[bool, Option("--score", help="Give log-probabilities, not text.")] = False,
    field: Annotated[
        str | None, Option(help="The prompt's field. By default prompt, messages or text.")
    ] = None,
    keep: Annotated[str, Option(help="Fields to copy to the output, as in id,label.")] = "id",
    parallel: Annotated[
        int, Option("-np", "--parallel", min=1, max=512, help="Rows that a replica steps together.")
    ] = 16,
    workers: Annotated[
        int | None, Option(min=1, help="Replicas, on Ray. By default one a GPU, or one a node.")
    ] = None,
    address: options.RayOption = None,
    system: options.SystemOption = None,
    raw: options.RawOption = False,
    predict: options.PredictOption = 512,
    temperature: options.TemperatureOption = 0.8,
    top_k: options.TopKOption = 40,
    top_p: options.TopPOption = 0.95,
    min_p: options.MinPOption = 0.05,
    seed: options.SeedOption = -1,
    tokenizer: options.TokenizerOption = None,
    backend: options.BackendOption = None,
    no_fuse: options.NoFuseOption = False,
    precision: options.PrecisionOption = options.Precision.FAST,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = 0,
) -> None:
    """Generate or score every row of a file. Run it again to go on after it was killed."""
    from ggpy_tools.batch import output
    from ggpy_tools.batch.identity import identify
    from ggpy_tools.batch.journal import open_journal
    from ggpy_tools.batch.replica import Replica
    from ggpy_tools.batch.rows import Request, Rows
    from ggpy_tools.batch.workers import run_on_ray

    sampling = (temperature, top_k, top_p, min_p, seed)
    job = Job(score, raw, system, predict, *sampling, tokenizer, precision, context)
    setup = Setup(source, backend, no_fuse, threads, parallel)
    kept = [name for name in map(str.strip, keep.split(",")) if name]
    job.sampler(0)  # checks its flags
    if predict == 0:
        raise gg.Error("-n: expected 1 or more, or -1 for no limit")
    if clashes := sorted({*kept} & {*output.FIELDS}):
        raise gg.Error(f"--keep: the output has a field {clashes[0]!r} of its own")
    rows = Rows(file, field)
    if target:
        output.check(target, [file, Path(source), Path(tokenizer or source)])

    destination = target or sys.stdout.buffer
    with Progress() as progress, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints notices there
        with progress.doing(f"reading {file}"):
            total, digest = rows.survey()
        with progress.doing(f"opening {source}"):
            identity = {"input": digest} | identify(source, tokenizer) | job.flags()
        path = target.with_name(f"{target.name}.progress") if target else None
        journal = stack.enter_context(open_journal(path, identity))
        if done := len(journal):
            _say(f"going on after {done} of {counted(total, 'row')}")

        def waiting() -> Iterator[Request]:
            return (request for request in rows.requests() if request.line not in journal)

        tokens, start = 0, time.perf_counter()
        with progress.doing(f"{'scoring' if score else 'generating'} {counted(total, 'row')}"):
            if workers is None and address is None:
                finished = Replica(job, setup).run(waiting())
            else:
                finished = run_on_ray(job, setup, address, workers, waiting, total - done)
            for line, result in finished:
                journal.add(line, result)
                done, tokens = done + 1, tokens + result.get("tokens", 0)
                if "error" in result:
                    _say(f"{file}, {rows.unit} {line}: {result['error']}")
                progress.advance(done, total)
        seconds = time.perf_counter() - start

        def results() -> Iterator[Result]:
            for (line, result), fields in zip(journal, rows.kept(kept), strict=True):
                yield {"line": line} | fields | result

        output.write(destination, results, kept)
        bad = sum("error" in result for _, result in journal)
    _say(
        f"{counted(total, 'row')}, {bad} bad | {counted(tokens, 'token')} "
        f"in {seconds:.1f} s, {tokens / seconds:.1f} t/s"
    )
    if bad:
        raise Exit(SOME_ROWS_BAD)


def _say(line: str) -> None:
    print(for_terminal(line), file=sys.stderr, flush=True)
