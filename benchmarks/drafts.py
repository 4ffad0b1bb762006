#!/usr/bin/env python3
"""Time verify steps against a plain step, and replies with drafts against replies without.

    drafts.py HuggingFaceTB/SmolLM2-135M-Instruct -b cpu
    drafts.py qwen35-27b.gguf -b cuda --only steps

All that is compared takes turns in one run, so that a busy machine slows each alike.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from typing import Any

from ggpy import llm

PASSAGE = (
    "The lighthouse at Carrow Point was built in 1874, after three grain ships were lost on the "
    "reef in a single winter. Its first keeper, a retired schoolmaster named Edwin Hale, kept a "
    "diary for thirty-one years, in which he recorded the weather, the passing ships and the birds "
    "that struck the lantern on foggy nights. Supplies came by boat once a month, when the sea "
    "allowed it. In 1921 the oil lamp gave way to an electric one, and in 1968 the last keeper "
    "locked the door and rowed ashore. Today the tower belongs to a trust, which opens it to "
    "visitors from May until the end of September."
)
COPYING = f"Repeat the following text exactly, word for word.\n\n{PASSAGE}"
WRITING = [
    "Write a short story about a robot that learns to paint.",
    "Explain why the sky is blue, and why sunsets are red.",
    "What should I think about before I adopt a dog?",
]
TURN = 4  # tokens
LEAST_COPYING, LEAST_WRITING = 1.8, 0.97


def step_seconds(model: llm.Model, batch: list[llm.Sequence], count: int) -> float:
    """A step of so many tokens for each sequence, until the host has its result, and its commit."""
    runner, on_device = model._runner, model._runner.on_one_accelerator
    slots, starts = [x._data.slot for x in batch], [len(x) for x in batch]
    counts = [count] * len(batch)
    tokens = random.choices(range(model.vocabulary), k=sum(counts))
    with runner.lock:
        start = time.perf_counter()
        runner.reserve(starts, counts)
        if count == 1:
            step = runner.schedule_rows(starts, counts, list(range(len(batch))), on_device)
        else:
            step = runner.schedule_verify(starts, counts, on_device)
        runner.wait(runner.run(step, slots, starts, tokens))
        if count > 1:
            runner.commit(step, slots, starts, counts)
        if on_device:  # a read waits for the device
            runner.sampler_buffers.tokens.read(slice(1))
        seconds = time.perf_counter() - start
        for slot, length in zip(slots, starts):
            runner.cache.truncate(slot, length)
    return seconds


def time_steps(model: llm.Model, counts: list[int], sequences: int, rounds: int) -> None:
    batch = [model.sequence() for _ in range(sequences)]
    model.step({x: random.choices(range(model.vocabulary), k=200) for x in batch})
    counts = [1, *counts]
    times = [[step_seconds(model, batch, count) for count in counts] for _ in range(4 + rounds)][4:]
    print("| Tokens of each sequence | Step and commit, ms | Plain steps |\n|--:|--:|--:|")
    for at, count in enumerate(counts):
        ratio = statistics.median(own[at] / own[0] for own in times)
        print(
            f"| {count} | {1e3 * statistics.median(own[at] for own in times):.2f} | {ratio:.2f} |"
        )


def race(models: list[llm.Model], prompt: str, **options: Any) -> list[tuple[float, Any]]:
    """Each model's tokens a second after the first, and its request. They write by turns."""
    requests = [x.request([{"role": "user", "content": prompt}], 128, **options) for x in models]
    streams = [x._loop.stream(request) for x, request in zip(models, requests)]
    for stream in streams:
        next(stream)
    seconds = [0.0] * len(models)
    while not all(x.has_ended for x in requests):
        for at, stream in enumerate(streams):
            start = time.perf_counter()
            list(itertools.islice(stream, TURN))
            seconds[at] += time.perf_counter() - start
    return [((len(x.reply.tokens) - 1) / own, x) for x, own in zip(requests, seconds)]


def time_replies(plain: llm.Model, drafting: llm.Model, rounds: int, is_exact: bool) -> bool:
    tasks = {
        "Copying, greedy": ([COPYING], {"temperature": 0}, LEAST_COPYING),
        "Writing, greedy": (WRITING, {"temperature": 0}, LEAST_WRITING),
        "Writing, sampled": (WRITING, {"temperature": 0.8, "seed": 1}, LEAST_WRITING),
    }
    race([plain, drafting], COPYING, temperature=0)  # it builds the plans
    print("\n| Task | Plain, tokens/s | With drafts | Ratio | Accepted | Same text |")
    print("|---|--:|--:|--:|--:|--:|")
    passes = True
    for name, (prompts, options, least) in tasks.items():
        pairs = []
        for turn in range(rounds):
            first, second = race([plain, drafting], prompts[turn % len(prompts)], **options)
            pairs.append((*first, *second))
        before, theirs, after, ours = zip(*pairs)
        ratio = statistics.median(x / y for x, y in zip(after, before))
        same = sum(x.reply.tokens == y.reply.tokens for x, y in zip(ours, theirs))
        accepted = (
            f"{sum(x.accepted_tokens for x in ours)} of {sum(x.drafted_tokens for x in ours)}"
        )
        speeds = " | ".join(f"{statistics.median(x):.0f}" for x in (before, after))
        print(f"| {name} | {speeds} | {ratio:.2f} | {accepted} | {same} of {rounds} |", flush=True)
        passes &= ratio >= least and (same == rounds or not is_exact)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-b", "--backend")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--draft", default="ngram", help="ngram, mtp or a model")
    parser.add_argument("--precision", default="fast")
    parser.add_argument("--only", choices=["steps", "replies"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[2, 3, 4, 6, 8, 9, 12, 16])
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    options = {"threads": args.threads, "precision": args.precision, "prefix_cache": False}
    plain = llm.load(args.model, args.backend, **options)
    if args.only != "replies":
        time_steps(plain, args.tokens, args.sequences, args.rounds)
    if args.only != "steps":
        drafting = llm.load(args.model, args.backend, draft=args.draft, **options)
        sys.exit(not time_replies(plain, drafting, args.rounds, args.precision == "exact"))


if __name__ == "__main__":
    main()
