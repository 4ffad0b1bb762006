#!/usr/bin/env python3
"""Make every figure of the cpu backend: speed beside llama-bench, memory, start-up and agreement.

    compare_cpu.py --llama-bench native/build/bin/llama-bench -t 2 [model.gguf ...]
    compare_cpu.py --llama-bench native/build/bin/llama-bench -t 16 --only targets

Without files, it writes random models of real shapes into --folder, once. It exits with 1 if
fused and unfused logits disagree, or if a matmul's time jumps with one more row.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

MODELS = ("rwkv7-0.1b", "qwen35-0.8b")
TYPES = ("f16", "q8_0", "q4_0")

COMMAND = "from ggpy_tools.cli import main; main()"
GGPY = [sys.executable, "-c", COMMAND]
WIDER = ("amx", "avx512", "avx512bw", "avxvnni")
ONLY_AVX2 = f"from ggpy_cpu.target import TARGETS; list(map(TARGETS.pop, {WIDER}))"
GGPY_AVX2 = [sys.executable, "-c", f"{ONLY_AVX2}; {COMMAND}"]

WARM_STARTS = 9

EXACT_NMSE = 1e-8
FAST_NMSE = 5e-3
PEERS_NMSE = dict.fromkeys(("qwen35-0.8b-q8_0", "qwen35-0.8b-q4_0"), 1.9e-2)
"""These random layers amplify the rounding to 8 bits. The limit is llama.cpp's error on Q8_0."""

MOST_ROWS = 128
LARGEST_STEP = 0.3
"""How much longer one more row may make a matmul take, beyond the share of work that it adds."""

DEPTH = 128
"""How many tokens each of several sequences holds before it is timed."""

Table = Iterator[list[str]]
"""Its headings, and then its rows."""
Timer = Callable[[], dict[str, float]]


class Goal(NamedTuple):
    model: str
    type: str
    ratios: dict[str, float]  # to llama.cpp, by test
    n_prompt: str = "512"
    n_gen: str = "0"
    sequences: int = 1


GOALS = {
    2: [Goal("llama-1b", "q4_k_m", {"pp512": 2.5, "tg32": 1.5}, n_gen="32")],
    16: [
        Goal("llama-8b", "q4_k_m", {"pp512": 2.48, "tg32": 1.64}, n_gen="32"),
        Goal("llama-1b", "f16", {"tg8": 2.0}, n_prompt="0", n_gen="8", sequences=8),
        Goal("qwen35-35b-a3b", "q4_k_m", {"pp512": 2.5}),
    ],
}
"""By the number of threads. The nearest to `-t` is run."""


def run(command: list[str]) -> tuple[str, int]:
    """What it prints, and its peak resident bytes."""
    with tempfile.TemporaryFile("w+") as errors:
        try:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        except OSError as error:
            sys.exit(f"{command[0]}: {error.strerror}")
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def bench_flags(args: argparse.Namespace, model: Path, repetitions: int) -> list[str]:
    sizes = ["-p", args.n_prompt, "-n", args.n_gen, "-r", str(repetitions)]
    return ["-m", str(model), "-o", "json", "-t", str(args.threads), *sizes]


def medians(command: list[str]) -> dict[str, float]:
    """Tokens a second by test. Both programs print the same fields."""
    speeds = {}
    for result in json.loads(run(command)[0]):
        test = f"pp{result['n_prompt']}" if result["n_prompt"] else f"tg{result['n_gen']}"
        speeds[test] = statistics.median(result["samples_ts"])
    return speeds


def batched_medians(command: list[str]) -> dict[str, float]:
    """The same from llama-batched-bench, whose first run is the warm-up."""
    results = [json.loads(x) for x in run(command)[0].splitlines() if x.startswith("{")]
    return {f"tg{results[0]['tg']}": statistics.median(x["speed_tg"] for x in results[1:])}


def best_turns(turns: int, ours: Timer, theirs: Timer) -> dict[str, tuple[float, float]]:
    """A machine's speed drifts from minute to minute, so the best turn of each counts."""
    peers, own = zip(*((theirs(), ours()) for _ in range(turns)))
    return {test: (max(x[test] for x in own), max(x[test] for x in peers)) for test in own[0]}


def beside(own: float, peer: float) -> list[str]:
    return [f"{own:,.1f}", f"{peer:,.1f}", f"{own / peer:.2f}"]


def in_turns(args: argparse.Namespace, ggpy: list[str], llama_bench: str) -> Table:
    yield ["Model", "Test", "ggpy", "llama.cpp", "Ratio"]
    for model in args.models:
        flags = bench_flags(args, model, args.repetitions)
        commands = [*ggpy, "bench", "-b", "cpu", *flags], [llama_bench, *flags]
        found = best_turns(args.turns, *(partial(medians, x) for x in commands))
        yield from ([model.stem, test, *beside(*speeds)] for test, speeds in found.items())


def targets(args: argparse.Namespace) -> Table:
    """llama.cpp gets flash attention, and a whole prompt in one step."""
    yield ["Model", "Test", "ggpy", "llama.cpp", "Ratio", "Target"]
    for goal in GOALS[min(GOALS, key=lambda threads: abs(threads - args.threads))]:
        model = random_model(args.folder, goal.model, goal.type)
        sizes = argparse.Namespace(threads=args.threads, n_prompt=goal.n_prompt, n_gen=goal.n_gen)
        flags, suffix = bench_flags(sizes, model, args.repetitions), ""
        theirs = partial(medians, [args.llama_bench, *flags, "-fa", "1"])
        if goal.sequences > 1:
            counts = ",".join([str(goal.sequences)] * (1 + args.repetitions))
            command = [str(Path(args.llama_bench).with_name("llama-batched-bench"))]
            command += ["-m", str(model), "-t", str(args.threads), "-tb", str(args.threads)]
            command += ["-c", str(2 * DEPTH * goal.sequences), "-npp", str(DEPTH), "-npl", counts]
            command += ["-ntg", goal.n_gen, "-fa", "on", "--output-format", "jsonl"]
            theirs, suffix = partial(batched_medians, command), f"x{goal.sequences}"
            flags += ["--sequences", str(goal.sequences), "-d", str(DEPTH)]
        ours = partial(medians, [*GGPY, "bench", "-b", "cpu", *flags])
        for test, speeds in best_turns(args.turns, ours, theirs).items():
            yield [model.stem, test + suffix, *beside(*speeds), f"{goal.ratios[test]:.2f}"]


def speed(args: argparse.Namespace) -> Table:
    return in_turns(args, GGPY, args.llama_bench)


def avx2(args: argparse.Namespace) -> Table:
    return in_turns(args, GGPY_AVX2, args.llama_bench_avx2)


def memory(args: argparse.Namespace) -> Table:
    yield ["Model", "File, MB", "Peak, MB", "Limit: file + 15% + 300 MB"]
    for model in args.models:
        size = model.stat().st_size
        _, peak = run([*GGPY, "bench", "-b", "cpu", *bench_flags(args, model, 1)])
        yield [model.stem, *(f"{x / 1e6:,.0f}" for x in (size, peak, 1.15 * size + 300e6))]


def first_token(command: list[str], cache: str) -> float:
    """Seconds from starting the process to its first byte of text."""
    environment = os.environ | {"GGPY_CACHE_DIR": cache}
    with tempfile.TemporaryFile("w+") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        start = time.perf_counter()
        with subprocess.Popen(command, env=environment, **streams) as process:
            first = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.communicate()
        if process.returncode or not first.strip():
            errors.seek(0)
            sys.exit(f"{' '.join(command)} gave no text:\n{errors.read()}")
    return seconds


def chat_model(args: argparse.Namespace) -> Path:
    """The GGUF file that was named, or else a Q8_0 copy of the model, which is made once."""
    if args.chat_model.endswith(".gguf"):
        return Path(args.chat_model)
    path = args.folder / f"{Path(args.chat_model).name}-q8_0.gguf"
    if not path.exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        run([*GGPY, "convert", args.chat_model, "--outtype", "q8_0", "-o", str(path)])
    return path


def start(args: argparse.Namespace) -> Table:
    """Both programs apply the chat template and choose their device. They take turns."""
    flags = ["-m", str(chat_model(args)), "-p", "What is the capital of France?", "-n", "2"]
    flags += ["--temp", "0", "-t", str(args.threads)]
    commands = [[*GGPY, "run", *flags], [*GGPY, "run", *flags, "-b", "cpu"]]
    if args.llama_completion:
        commands.append([args.llama_completion, *flags, "--single-turn", "--no-display-prompt"])
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = ([first_token(x, cache) for x in commands] for _ in range(WARM_STARTS + 1))
    medians = [statistics.median(times) for times in zip(*warm)]
    rows = {"Empty caches": cold[0], "Warm": medians[0], "Warm, with `-b cpu`": medians[1]}
    yield ["To the first token", "ggpy", *(["llama.cpp", "Ratio"] if medians[2:] else [])]
    for name, seconds in rows.items():
        others = (x for peer in medians[2:] for x in (f"{peer:.2f} s", f"{seconds / peer:.2f}"))
        yield [name, f"{seconds:.2f} s", *others]


def call(args: argparse.Namespace) -> Table:
    import numpy as np

    import ggpy as gg

    plan = gg.compile(gg.relu(gg.input("x", (4, 64))), "cpu", threads=args.threads)
    x = np.ones((4, 64), np.float32)
    seconds = statistics.median(timeit.repeat(lambda: plan(x=x), number=200, repeat=101)) / 200
    yield ["Plan", "A call"]
    yield ["One op, NumPy in and out", f"{seconds * 1e6:.1f} us"]


def rows(args: argparse.Namespace) -> Table:
    """One matmul at every number of rows. They take turns, and the best time of each counts."""
    import contest
    import numpy as np
    import random_gguf
    from model_shapes import matrix

    import ggpy as gg

    counts, shown, size = range(1, MOST_ROWS + 1), (1, 2, 4, 8, 16, 32, MOST_ROWS), 2048
    yield ["Weights, us with rows:", *map(str, shown), "Largest step", "To rows"]
    clock = time.thread_time if args.threads == 1 else time.perf_counter
    rng, largest = np.random.default_rng(0), 0.0
    x = rng.standard_normal((MOST_ROWS, size), np.float32)

    def best_times(calls: list[Callable[[], object]], turns: int) -> list[float]:
        timers = [timeit.Timer(each, timer=clock) for each in calls]
        times = [[min(timer.repeat(2, 1)) for timer in timers] for _ in range(turns)]
        return list(map(min, zip(*times)))

    for dtype in ("f16", "q8_0", "q6_k", "q4_k"):
        tensor = matrix("w", size, size, random_gguf.Type[dtype.upper()])
        blocks = random_gguf.random_data(tensor, rng)
        w = gg.const(
            blocks.view(np.float16) if dtype == "f16" else blocks, dtype, shape=(size, size)
        )
        products = (gg.mul_mat(w, gg.const(x[:count])) for count in counts)
        calls = [contest.in_place([y], "cpu", threads=args.threads).call for y in products]
        best = dict(zip(counts, best_times(calls, args.turns)))
        steps = {n: best[n] / best[n - 1] - n / (n - 1) for n in counts[1:]}
        checked = set()
        while (count := max(steps, key=steps.get)) not in checked:  # the largest may be noise
            fewer, more = best_times(calls[count - 2 : count], 10 * args.turns)
            steps[count] = more / fewer - count / (count - 1)
            checked.add(count)
        step = steps[count]
        yield [dtype, *(f"{1e6 * best[n]:,.0f}" for n in shown), f"{step:+.0%}", str(count)]
        largest = max(largest, step)
    if largest > LARGEST_STEP:
        sys.exit(f"one more row took {largest:.0%} longer than its share")


def agreement(args: argparse.Namespace) -> Table:
    """Against unfused, exact logits: after a prompt, and at each of four more tokens."""
    import numpy as np

    from ggpy import llm

    def logits(path: Path, **options: object) -> np.ndarray:
        model = llm.load(path, "cpu", threads=args.threads, **options)
        tokens = np.random.default_rng(0).integers(model.vocabulary, size=132).tolist()
        feeds = [tokens[:-4], *([token] for token in tokens[-4:])]
        with model.sequence() as sequence:
            return np.array([sequence.feed(feed) for feed in feeds], np.float64)

    yield ["Model", "NMSE, fused and exact", "NMSE, fused and fast"]
    faults = []
    for model in args.models:
        expected = logits(model, fuse=False, precision="exact")
        exact, fast = (
            np.square(logits(model, precision=name) - expected).sum() / np.square(expected).sum()
            for name in ("exact", "fast")
        )
        yield [model.stem, f"{exact:.0e}", f"{fast:.0e}"]
        if not (exact < EXACT_NMSE and fast < PEERS_NMSE.get(model.stem, FAST_NMSE)):
            faults.append(model.name)
    if faults:
        sys.exit(f"the logits disagree for {', '.join(faults)}")


# Those that load ggpy here come last, as a child's peak memory starts from its parent's.
PARTS = {
    part.__name__: part for part in (speed, avx2, targets, memory, start, call, rows, agreement)
}


def random_model(folder: Path, name: str, kind: str) -> Path:
    path, script = folder / f"{name}-{kind}.gguf", Path(__file__).with_name("random_gguf.py")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        run([sys.executable, str(script), name, kind, f"{path}.part"])
        os.replace(f"{path}.part", path)
    return path


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path, help="GGUF files")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "ggpy-models"))
    parser.add_argument("--only", action="append", choices=PARTS, help="may be given again")
    parser.add_argument("--llama-bench", help="built by build_llama_cpu.sh")
    parser.add_argument("--llama-bench-avx2", help="the same, built for AVX2 alone")
    parser.add_argument("--llama-completion", help="llama.cpp's program, for the start table")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-t", "--threads", type=int, required=True)
    parser.add_argument("-p", "--n-prompt", default="512")
    parser.add_argument("-n", "--n-gen", default="128")
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="timed runs in a turn")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if min(args.turns, args.threads, args.repetitions) < 1:
        parser.error("--turns, --threads and --repetitions must be 1 or more")
    if missing := [path for path in args.models if not path.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    args.only = args.only or [x for x in PARTS if x != "avx2" or args.llama_bench_avx2]
    peers = {"speed": "llama_bench", "targets": "llama_bench", "avx2": "llama_bench_avx2"}
    for part, flag in peers.items():
        if part in args.only and not getattr(args, flag):
            parser.error(f"the {part} table needs --{flag.replace('_', '-')}")
    if not args.models and set(args.only) - {"targets", "start", "call", "rows"}:
        args.models = [random_model(args.folder, name, kind) for name in MODELS for kind in TYPES]
    return args


def main() -> None:
    args = arguments()
    for name in filter(args.only.__contains__, PARTS):
        table = PARTS[name](args)
        headings = next(table)
        print(f"\n{name}:\n\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
        for row in table:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
