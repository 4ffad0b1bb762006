#!/usr/bin/env python3
"""Time `ggpy serve` with streaming clients, against `generate_batch` on the same prompts.

over_http.py model.gguf -b cuda
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

import ggpy as gg
from ggpy import llm

LEAST_SHARE = 0.9
GGPY = (sys.executable, "-c", "from ggpy_tools.cli import main; main()")

Prompts = list[list[int]]


class Baseline(NamedTuple):
    seconds: float
    rounds: list[Prompts]  # the first warms up
    ends: list[int]  # both sides ban these tokens
    vocabulary: int
    has_tokenizer: bool


def directly(args: argparse.Namespace) -> Baseline:
    model = llm.load(args.model, args.backend, threads=args.threads)
    dice, ends = random.Random(0), sorted(model.stop_tokens)
    rounds = [
        [dice.choices(range(model.vocabulary), k=args.prompt) for _ in range(args.clients * count)]
        for count in (args.warm_up, args.requests)
    ]
    options = {"parallel": args.clients, "seed": 0, "logit_bias": dict.fromkeys(ends, -np.inf)}
    for prompts in rounds:
        start = time.perf_counter()
        replies = list(model.generate_batch(prompts, args.reply, **options))
        seconds = time.perf_counter() - start
        if any(len(x.tokens) != args.reply or x.cached_tokens for x in replies):
            sys.exit("a reply was cut short, or had cached tokens")
    has_tokenizer = False
    with contextlib.suppress(gg.FileError):
        has_tokenizer = bool(model.tokenizer)
    return Baseline(seconds, rounds, ends, model.vocabulary, has_tokenizer)


def write_tokenizer(path: Path, vocabulary: int) -> Path:
    """A random model has none, and a server must write text. In this one each token is a word."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["a", "b", "ab", *(f"\u0120{x:x}" for x in range(3, vocabulary))])
    writer.add_token_merges(["a b"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path


@contextlib.contextmanager
def serving(args: argparse.Namespace, baseline: Baseline) -> Iterator[int]:
    """The port of a server."""
    words = [*GGPY, "serve", "--port", "0", "-m", args.model, "-b", args.backend]
    words += ["-np", str(args.clients), *(["-t", str(args.threads)] if args.threads else [])]
    with tempfile.TemporaryDirectory() as folder:
        if not baseline.has_tokenizer:
            path = write_tokenizer(Path(folder, "words.gguf"), baseline.vocabulary)
            words += ["--tokenizer", str(path)]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
            try:
                while not (line := server.stderr.readline()).startswith("serving"):
                    print(line or sys.exit("the server did not start"), end="", file=sys.stderr)
                yield int(line.rpartition(":")[2])
            finally:
                server.terminate()
                print(server.stderr.read(), end="", file=sys.stderr)


async def ask(port: int, body: dict[str, object]) -> list[float]:
    """When it was sent, and when each chunk of text came. A library would take a core for this."""
    times, data, usage = [time.perf_counter()], json.dumps(body).encode(), {}
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode() + data)
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
        while True:
            event = (await reader.readuntil(b"\n\n")).partition(b"data: ")[2]
            if b'"usage":{' in event:
                usage = json.loads(event)["usage"]
            elif event.startswith(b"{"):
                times.append(time.perf_counter())
    if not usage or usage["completion_tokens"] != body["max_tokens"]:
        sys.exit(f"a reply did not run in full: {usage}")
    return times


def over_http(
    args: argparse.Namespace, port: int, prompts: Prompts, ends: list[int]
) -> list[list[float]]:
    body = {"max_tokens": args.reply, "seed": 0, "logit_bias": dict.fromkeys(ends, -100)}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    waiting = iter(prompts)

    async def client() -> list[list[float]]:
        return [await ask(port, body | {"prompt": x}) for x in waiting]

    async def clients() -> list[list[list[float]]]:
        return await asyncio.gather(*(client() for _ in range(args.clients)))

    return [x for own in asyncio.run(clients()) for x in own]


def report(
    args: argparse.Namespace, direct: float, seconds: float, times: list[list[float]]
) -> float:
    """Returns the server's share of the throughput of `generate_batch`, which took `direct`."""
    tokens, share = len(times) * args.reply, direct / seconds
    print(f"generate_batch: {tokens / direct:,.0f} output tokens a second")
    print(f"over HTTP: {tokens / seconds:,.0f}, which is {share:.0%}")
    gaps = [y - x for own in times for x, y in pairwise(own[1:])]
    for name, values in (
        ("to the first token", [x[1] - x[0] for x in times]),
        ("between chunks", gaps),
    ):
        median, worst = np.percentile(values, [50, 99]) * 1000
        print(f"{name}: median {median:,.1f} ms, 99th percentile {worst:,.1f} ms")
    print(f"tokens in a chunk: {tokens / (len(gaps) + len(times)):.2f}")
    return share


def compare(args: argparse.Namespace) -> float:
    # In a process of its own, so that the device is free again for the server.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        baseline = pool.submit(directly, args).result()
    with serving(args, baseline) as port:
        for prompts in baseline.rounds:
            start = time.perf_counter()
            times = over_http(args, port, prompts, baseline.ends)
            seconds = time.perf_counter() - start
    return report(args, baseline.seconds, seconds, times)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-b", "--backend", default="cpu")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=4, help="of each client, in turn")
    parser.add_argument("--warm-up", type=int, default=2, help="requests before those, untimed")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--reply", type=int, default=128)
    return parser.parse_args()


def main() -> None:
    if compare(arguments()) < LEAST_SHARE:
        sys.exit(f"less than {LEAST_SHARE:.0%}")


if __name__ == "__main__":
    main()
