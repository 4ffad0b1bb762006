"""Decode for a long time, with sequences coming and going, and see whether memory grows.

python benchmarks/long_run.py model.gguf -b cpu
"""

import argparse
import gc
import random
import sys
import tempfile
from pathlib import Path

from ggpy import llm
from ggpy.runtime import discovery

LIVE, LONGEST = 16, 400  # sequences at once, and tokens in one
ALLOWED = 2**21  # bytes of growth in the second half, by which time every plan is built


def resident() -> int:
    """This process's bytes in memory, on Linux."""
    gc.collect()
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["VmRSS"].split()[0])


def churn(model: llm.Model, live: list[llm.Sequence], dice: random.Random, path: Path) -> None:
    """One of the things that a server does between steps, now and then."""
    live[:] = [each for each in live if len(each) < LONGEST]  # left to the collector
    roll, has_room = dice.randrange(60), len(live) < LIVE
    if not live or (roll < 4 and has_room):
        live.append(model.sequence(history=dice.choice([0, 8])))
        live[-1].feed(dice.choices(range(model.vocabulary), k=dice.randint(1, 40)), logits=False)
    elif roll == 4 and has_room:
        live.append(dice.choice(live).fork())
    elif roll == 5 and has_room:
        dice.choice(live).save(path)
        live.append(model.restore(path))
    elif roll == 6 and has_room:
        live.append(model.sequence(history=8))
        live[-1].feed(range(12))
        live[-1].rollback(dice.randint(1, 8))
    elif roll in (7, 8, 9):
        live.pop(dice.randrange(len(live))).close()


def warm_up(model: llm.Model) -> None:
    """Grow the pools and build every kind of step, which is growth that ends."""
    live = [model.sequence(history=8) for _ in range(LIVE)]
    for _ in range(LONGEST // 40):
        model.step(dict.fromkeys(live, range(40)))
    for count in range(LIVE):
        model.step(dict.fromkeys(live[: count + 1], 0))
    live[0].feed([0], logits=False)
    live[0].fork().rollback(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-b", "--backend", default="cpu")
    parser.add_argument("-n", "--tokens", type=int, default=100_000)
    parser.add_argument("-t", "--threads", type=int)
    arguments = parser.parse_args()
    model = llm.load(arguments.model, arguments.backend, context=512, threads=arguments.threads)
    device = discovery.backend(arguments.backend)
    warm_up(model)

    live: list[llm.Sequence] = []
    dice, decoded, samples = random.Random(0), 0, []
    print("   tokens  resident MiB  free on the device MiB")
    with tempfile.TemporaryDirectory() as folder:
        for tenth in range(1, 11):
            while decoded < arguments.tokens * tenth // 10:
                churn(model, live, dice, Path(folder, "sequence"))
                decoded += len(model.step({x: dice.randrange(model.vocabulary) for x in live}))
            held, free = resident(), 0 if device.host else device.free_memory() or 0
            samples.append((held, -free))
            print(f"{decoded:9}  {held / 2**20:12.2f}  {free / 2**20:22.2f}", flush=True)
    growth = max(end - middle for middle, end in zip(samples[4], samples[-1]))
    print(f"growth in the second half: {growth / 2**20:.2f} MiB")
    sys.exit(growth > ALLOWED)


if __name__ == "__main__":
    main()
