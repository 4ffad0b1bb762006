#!/usr/bin/env python3
"""Make every figure of the cpu backend: speed beside llama-bench, memory, start-up and agreement.

    compare_cpu.py --llama-bench native/build/bin/llama-bench -t 2 [model.gguf ...]

Without files, it writes random models of real shapes into --folder, once. It exits with 1 if
fused and unfused logits disagree.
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
from collections.abc import Iterator
from pathlib import Path

MODELS = ("rwkv7-0.1b", "qwen35-0.8b")
TYPES = ("f16", "q8_0", "q4_0")

COMMAND = "from ggpy_tools.cli import main; main()"
GGPY = [sys.executable, "-c", COMMAND]
ONLY_AVX2 = "from ggpy_cpu.target import TARGETS; del TARGETS['avx512'], TARGETS['avxvnni']"
GGPY_AVX2 = [sys.executable, "-c", f"{ONLY_AVX2}; {COMMAND}"]

WARM_STARTS = 9

EXACT_NMSE = 1e-8
FAST_NMSE = 5e-3
PEERS_NMSE = dict.fromkeys(("qwen35-0.8b-q8_0", "qwen35-0.8b-q4_0"), 1.9e-2)
"""These random layers amplify the rounding to 8 bits. The limit is llama.cpp's error on Q8_0."""

Table = Iterator[list[str]]
"""Its headings, and then its rows."""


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


def in_turns(args: argparse.Namespace, ggpy: list[str], llama_bench: str) -> Table:
    """A machine's speed drifts from minute to minute, so the best turn of each counts."""
    yield ["Model", "Test", "ggpy", "llama.cpp", "Ratio"]
    for model in args.models:
        flags, ours, theirs = bench_flags(args, model, args.repetitions), [], []
        for _ in range(args.turns):
            theirs.append(medians([llama_bench, *flags]))
            ours.append(medians([*ggpy, "bench", "-b", "cpu", *flags]))
        for test in ours[0]:
            own, peer = (max(speeds[test] for speeds in turns) for turns in (ours, theirs))
            yield [model.stem, test, f"{own:,.1f}", f"{peer:,.1f}", f"{own / peer:.2f}"]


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
        beside = (x for peer in medians[2:] for x in (f"{peer:.2f} s", f"{seconds / peer:.2f}"))
        yield [name, f"{seconds:.2f} s", *beside]


def call(args: argparse.Namespace) -> Table:
    import numpy as np

    import ggpy as gg

    plan = gg.compile(gg.relu(gg.input("x", (4, 64))), "cpu", threads=args.threads)
    x = np.ones((4, 64), np.float32)
    seconds = statistics.median(timeit.repeat(lambda: plan(x=x), number=200, repeat=101)) / 200
    yield ["Plan", "A call"]
    yield ["One op, NumPy in and out", f"{seconds * 1e6:.1f} us"]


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
PARTS = {part.__name__: part for part in (speed, avx2, memory, start, call, agreement)}


def random_models(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    script = str(Path(__file__).with_name("random_gguf.py"))
    for name in MODELS:
        for kind in TYPES:
            path = folder / f"{name}-{kind}.gguf"
            if not path.exists():
                run([sys.executable, script, name, kind, f"{path}.part"])
                os.replace(f"{path}.part", path)
            yield path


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
    for part, flag in (("speed", "llama_bench"), ("avx2", "llama_bench_avx2")):
        if part in args.only and not getattr(args, flag):
            parser.error(f"the {part} table needs --{flag.replace('_', '-')}")
    if not args.models and set(args.only) - {"start", "call"}:
        args.models = list(random_models(args.folder))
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
