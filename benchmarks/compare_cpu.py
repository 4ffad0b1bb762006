#!/usr/bin/env python3
"""Time ggpy's cpu backend against llama-bench, with the same files and threads.

    compare_cpu.py --llama-bench FOLDER/build/bin/llama-bench -t 2 model.gguf ...

The two take turns, as a machine's speed drifts from minute to minute. Each turn
gives a median, and the table compares the best turn of each.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

GGPY = [sys.executable, "-c", "from ggpy_tools.cli import main; main()", "bench", "-b", "cpu"]


def measure(command: list[str]) -> dict[str, float]:
    """Median tokens a second by test. Both programs print the same fields."""
    try:
        process = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{process.stderr}")
    speeds = {}
    for result in json.loads(process.stdout):
        test = f"pp{result['n_prompt']}" if result["n_prompt"] else f"tg{result['n_gen']}"
        speeds[test] = statistics.median(result["samples_ts"])
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", help="GGUF files")
    parser.add_argument("--llama-bench", required=True, help="built by build_llama_cpu.sh")
    parser.add_argument("-t", "--threads", required=True)
    parser.add_argument("-p", "--n-prompt", default="512")
    parser.add_argument("-n", "--n-gen", default="128")
    parser.add_argument("-r", "--repetitions", default="3", help="timed runs in a turn")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if args.turns < 1:
        parser.error("--turns must be 1 or more")
    flags = ["-t", args.threads, "-p", args.n_prompt, "-n", args.n_gen, "-r", args.repetitions]

    print("| Model | Test | ggpy | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
    for model in args.models:
        ours, theirs = [], []
        for turn in range(args.turns):
            print(f"{model}: turn {turn + 1} of {args.turns}", file=sys.stderr)
            theirs.append(measure([args.llama_bench, "-m", model, "-o", "json", *flags]))
            ours.append(measure([*GGPY, "-m", model, "-o", "json", *flags]))
        for test in ours[0]:
            ggpy, peer = (max(speeds[test] for speeds in turns) for turns in (ours, theirs))
            print(f"| {Path(model).name} | {test} | {ggpy:.1f} | {peer:.1f} | {ggpy / peer:.2f} |")


if __name__ == "__main__":
    main()
