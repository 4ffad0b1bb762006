#!/usr/bin/env python3
"""Time a batch of mixed requests against the model's own rates, and the next turn of a chat.

serving.py model.gguf -b cuda
"""

import argparse
import contextlib
import gc
import heapq
import random
import statistics
import sys
import time
from typing import NamedTuple

import numpy as np

from ggpy import llm
from ggpy_tools.measure.models import Case, tokens_per_second

LEAST_SHARE = 0.85
PROMPTS_TOGETHER, TIMED_STEPS, TURNS = 16, 5, 3
MESSAGE, ANSWER = 32, 8  # tokens in each turn of the conversation


class Lengths(NamedTuple):
    prompt: int
    reply: int


def load(args: argparse.Namespace, prefix_cache: bool) -> llm.Model:
    model = llm.load(args.model, args.backend, threads=args.threads, prefix_cache=prefix_cache)
    model.stop_tokens, model.stop_texts = frozenset(), ()
    return model


def batch_seconds(model: llm.Model, work: list[Lengths], parallel: int, firsts: list[int]) -> float:
    """Each prompt takes its first token from `firsts`, so that it shares nothing."""
    dice, vocabulary = random.Random(1), range(model.vocabulary)
    prompts = [[firsts.pop(), *dice.choices(vocabulary, k=x.prompt - 1)] for x in work]
    start = time.perf_counter()
    requests = (model.request(ids, x.reply, seed=0) for ids, x in zip(prompts, work))
    ended = list(model.run(requests, parallel))
    seconds = time.perf_counter() - start
    for request in ended:
        if request.error or request.cached_tokens:
            sys.exit(f"a request did not run in full: {request.error or 'it had cached tokens'}")
    if sum(len(x.reply.tokens) for x in ended) != sum(x.reply for x in work):
        sys.exit("some replies were cut short; lower --prompts or --replies")
    return seconds


def batch_sizes(work: list[Lengths], parallel: int) -> np.ndarray:
    """Of each decode step, if a request began as soon as another ended and prompts took no time."""
    ends, sizes = [0] * parallel, np.zeros(sum(x.reply for x in work), int)
    for each in work:
        start, steps = ends[0], each.reply - 1  # the prefill gives the first token
        heapq.heapreplace(ends, start + steps)
        sizes[start : start + steps] += 1
    return sizes[sizes > 0]


def step_seconds(model: llm.Model, most: int, depth: int) -> dict[int, float]:
    """A decode step's time for batch sizes up to `most`, from the smallest up."""
    dice, vocabulary = random.Random(2), range(model.vocabulary)
    usual = [1, 4, 8, 16, 32, 48, *range(64, most, 32)]
    found: dict[int, float] = {}
    with contextlib.ExitStack() as stack:
        sequences = [stack.enter_context(model.sequence()) for _ in range(most)]
        model.step({each: dice.choices(vocabulary, k=depth) for each in sequences})
        for size in [*(x for x in usual if x < most), most]:
            times = []
            for _ in range(1 + TIMED_STEPS):
                tokens = dict(zip(dice.sample(sequences, size), dice.choices(vocabulary, k=size)))
                start = time.perf_counter()
                model.step(tokens)
                times.append(time.perf_counter() - start)
            found[size] = statistics.median(times[1:])  # the first may build a plan
    return found


def time_batch(model: llm.Model, args: argparse.Namespace) -> bool:
    dice, parallel = random.Random(args.seed), min(args.parallel or args.requests, args.requests)
    work = [
        Lengths(dice.randint(*args.prompts), dice.randint(*args.replies))
        for _ in range(args.requests)
    ]
    read, written = map(sum, zip(*work))
    depth = sum(x.reply * (x.prompt + x.reply // 2) for x in work) // written

    steps = step_seconds(model, parallel, depth)
    case = Case(read // len(work), 0, min(PROMPTS_TOGETHER, parallel), 0)
    pp = statistics.median(tokens_per_second(model, case) for _ in range(3))
    sizes = batch_sizes(work, parallel)
    decoding = float(np.interp(sizes, list(steps), list(steps.values())).sum())
    predicted = read / pp + decoding

    firsts = dice.sample(range(model.vocabulary), parallel + len(work))
    # It halves from step to step, so the plans for all sizes of batch get built.
    warm_up = [Lengths(2, 3 + (parallel // (n + 1)).bit_length()) for n in range(parallel)]
    batch_seconds(model, warm_up, parallel, firsts)
    seconds = batch_seconds(model, work, parallel, firsts)

    print(
        f"{len(work)} requests, {parallel} at a time: {read:,} tokens read, {written:,} written\n"
    )
    print("| Part | Rate | Seconds |\n|---|---|--:|")
    print(f"| Prompts | {case.name}x{case.sequences}: {pp:,.0f} t/s | {read / pp:.2f} |")
    rates = ", ".join(f"x{size} {size / each:,.0f}" for size, each in steps.items())
    print(f"| Replies, in {len(sizes):,} steps | tg at {depth:,}: {rates} t/s | {decoding:.2f} |")
    print(f"| Predicted | {written / predicted:,.0f} written t/s | {predicted:.2f} |")
    print(f"| Measured | {written / seconds:,.0f} written t/s | {seconds:.2f} |")
    print(f"\nThe batch runs at {predicted / seconds:.1%} of the predicted speed.\n", flush=True)
    return predicted / seconds >= LEAST_SHARE


def time_turns(model: llm.Model, length: int, name: str) -> None:
    dice, vocabulary = random.Random(3), range(model.vocabulary)
    conversation, times = dice.choices(vocabulary, k=length - ANSWER), []
    for _ in range(2 + TURNS):  # the opening, and a turn that may build plans
        start = time.perf_counter()
        tokens = model.generate_tokens(conversation, ANSWER, seed=0)
        first = next(tokens)
        times.append(time.perf_counter() - start)
        conversation = [*conversation, first, *tokens, *dice.choices(vocabulary, k=MESSAGE)]
    milliseconds = 1e3 * statistics.median(times[2:])
    print(f"The first token after {length:,} takes {milliseconds:,.1f} ms {name}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model")
    add("-b", "--backend", default="cuda")
    add("-t", "--threads", type=int)
    add("--requests", type=int, default=256, help="0 skips the batch")
    add("-np", "--parallel", type=int, default=0, help="requests at a time; 0 is all")
    add("--prompts", type=int, nargs=2, default=(16, 768), metavar=("LEAST", "MOST"))
    add("--replies", type=int, nargs=2, default=(16, 256), metavar=("LEAST", "MOST"))
    add("--conversation", type=int, default=4000, help="its tokens; 0 skips the turns")
    add("-s", "--seed", type=int, default=0)
    args = parser.parse_args()
    if not all(0 < least <= most for least, most in (args.prompts, args.replies)):
        parser.error("--prompts and --replies take a least length of 1 or more, and then the most")
    if min(args.requests, args.parallel, args.conversation) < 0 or 0 < args.conversation <= ANSWER:
        parser.error(f"no count may be negative, and --conversation must be 0 or above {ANSWER}")
    model = load(args, prefix_cache=True)
    passed = not args.requests or time_batch(model, args)
    if args.conversation:
        time_turns(model, args.conversation, "with the prefix cache")
        del model
        gc.collect()
        time_turns(load(args, prefix_cache=False), args.conversation, "without it")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
