#!/usr/bin/env python3
"""Time a GPU backend on models of real shapes, beside other engines' figures for an H100.

    compare_gpu.py -b cuda --json cuda.json --svg cuda.svg
    compare_gpu.py -b vulkan --rows 'f16 tg128$'
    compare_gpu.py -b offload
    compare_gpu.py --read cuda.json later.json --svg cuda.svg

Each row has a process, so one that fails loses no other. They load, check and warm up
together, and are then timed one at a time.
"""

import argparse
import contextlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import gpu_report
import gpu_rows
import random_gguf
from gpu_report import Result
from gpu_rows import Row
from model_shapes import MODELS

from ggpy.system.files import replacing, write_text

FORMAT = "ggpy-compare-gpu-1"
WORST_NMSE = 1e-2
"""Rounding activations to 8 bits stays well below this, and a wrong kernel gives about 1."""
FIRST_TOKEN = """
import sys
from ggpy import llm
print(next(llm.load(*sys.argv[1:]).generate_tokens(range(1, 17), temperature=0)), flush=True)
"""
CACHES = ("GGPY_CACHE_DIR", "CUDA_CACHE_PATH", "__GL_SHADER_DISK_CACHE_PATH", "XDG_CACHE_HOME")


class Failed(Exception):
    pass


class Child:
    """A Python process that answers in lines of JSON."""

    def __init__(self, *arguments: str, environment: dict[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        command = [sys.executable, *arguments]
        self._process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def answer(self, seconds: float) -> Result:
        timer = threading.Timer(seconds, self._process.kill)
        timer.daemon = True
        timer.start()
        line = self._process.stdout.readline()
        late = timer.finished.is_set()
        timer.cancel()
        if line:
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().splitlines()
        print(*lines[-25:], sep="\n", file=sys.stderr)
        last = lines[-1][:300] if lines else ""
        raise Failed(f"no answer in {seconds:g} s" if late else f"status {status}: {last}")

    def go_on(self) -> None:
        print(file=self._process.stdin, flush=True)

    def end(self) -> None:
        """It gets time to write its caches, and its memory is free again on return."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._process.kill()
        self._process.wait()
        self._log.close()


def model_file(folder: Path, model: str, type: str) -> Path:
    path = folder / f"{model}-{type}.gguf"
    if not path.exists():
        with replacing(path) as temporary:
            command = [sys.executable, random_gguf.__file__, model, type, temporary]
            if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
                raise Failed(f"{path} could not be written")
    return path


def warm_up(row: Row, file: Future[Path], args: argparse.Namespace) -> tuple[Child | None, Result]:
    try:
        task = [row, str(file.result()), args.backend, args.repetitions, args.check, args.profile]
        child = Child(gpu_rows.__file__, json.dumps(task))
        found = child.answer(args.timeout)
    except (Failed, OSError) as error:
        return None, {"error": str(error)}
    if not found.get("nmse", 0) < WORST_NMSE:
        found["error"] = f"the fused logits have an NMSE of {found['nmse']:.1e}"
        found["nmse"] = found["nmse"] if math.isfinite(found["nmse"]) else None
    return child, found


def time_row(row: Row, child: Child, args: argparse.Namespace) -> Result:
    found: Result = {}
    try:
        child.go_on()
        found |= child.answer(args.timeout)
        rates = args.bandwidth * 1e9, args.tflops * 1e12
        found["limit_ts"] = gpu_rows.limit(row, found["state_bytes"], *rates)
        found |= child.answer(args.timeout)
    except (Failed, OSError) as error:
        found["error"] = str(error)
    child.end()
    return found


def time_start(file: Future[Path], args: argparse.Namespace) -> Result:
    """From the start of Python to the token after a prompt of 16, with the file in memory."""
    found: Result = {}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | dict.fromkeys(CACHES, cache)
        try:
            path = str(file.result())
            for name in ("cold_s", "warm_s"):
                start = time.perf_counter()
                child = Child("-c", FIRST_TOKEN, path, args.backend, environment=environment)
                child.answer(args.timeout)
                found[name] = time.perf_counter() - start
                child.end()
        except (Failed, OSError) as error:
            found["error"] = str(error)
    return found


def waves(rows: list[Row], most: int, gigabytes: float) -> list[list[Row]]:
    """Each row joins the first wave that has room for it."""
    found: list[list[Row]] = []
    for row in rows:
        fitting = (
            wave
            for wave in found
            if len(wave) < most and sum(x.gigabytes for x in [*wave, row]) <= gigabytes
        )
        if wave := next(fitting, None):
            wave.append(row)
        else:
            found.append([row])
    return found


def measure(rows: list[Row], args: argparse.Namespace) -> Iterator[tuple[Row, Result]]:
    args.models.mkdir(parents=True, exist_ok=True)
    speeds = [row for row in rows if row.test != "start"]
    with ThreadPoolExecutor(2 * len(rows)) as pool:
        names = dict.fromkeys(row[:2] for row in rows)
        files = {name: pool.submit(model_file, args.models, *name) for name in names}
        for wave in waves(speeds, args.jobs, args.memory):
            ready = list(pool.map(lambda row: warm_up(row, files[row[:2]], args), wave))
            wait(files.values())  # nothing else runs while a row is timed
            for row, (child, found) in zip(wave, ready):
                yield row, found | (time_row(row, child, args) if child else {})
        for row in rows:
            if row.test == "start":
                yield row, time_start(files[row[:2]], args)


def read(paths: list[Path]) -> list[Result]:
    """A row of a later file takes the place of an earlier one's."""
    results = {}
    for path in paths:
        try:
            stored = json.loads(path.read_text())
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']!r}, not {FORMAT!r}")
            results |= {(x["backend"], x["name"]): x for x in stored["rows"]}
        except (OSError, KeyError, TypeError, ValueError) as error:
            sys.exit(f"{path}: cannot be read: {error}")
    return list(results.values())


def arguments() -> tuple[argparse.Namespace, list[Row]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("-b", "--backend", default="cuda")
    add("--rows", default="", help="a regular expression for names like 'rwkv7-1.5b f16 tg128'")
    add("--model", choices=MODELS, help="run the rows on this model instead")
    add("--models", type=Path, default=Path("build/models"), help="keeps the files, 120 GB in all")
    add("-r", "--repetitions", type=int, default=5)
    add("-j", "--jobs", type=int, default=12, help="the most rows on the GPU at once")
    add("--memory", type=float, default=76, help="the gigabytes that those may take together")
    add("--timeout", type=float, default=240, help="seconds for a row to warm up, or to be timed")
    add("--no-check", dest="check", action="store_false", help="skip the unfused exact run")
    add("--profile", action="store_true", help="add the time of each kind of span to the JSON")
    add("--bandwidth", type=float, default=3219, help="the GPU's GB/s, for the limit")
    add("--tflops", type=float, default=989, help="its dense F16 TFLOP/s, likewise")
    add("--read", type=Path, nargs="+", help="time nothing, and report these JSON files")
    add("--json", type=Path, help="is written again after each row")
    add("--svg", type=Path)
    args = parser.parse_args()
    rows = gpu_rows.ROWS.get(args.backend.partition(":")[0], gpu_rows.ROWS["cuda"])
    if args.model:
        rows = list(dict.fromkeys(row._replace(model=args.model, peer=None) for row in rows))
    chosen = [row for row in rows if re.search(args.rows, row.name)]
    if not chosen:
        parser.error(f"--rows matches none of: {', '.join(row.name for row in rows)}")
    if min(args.jobs, args.repetitions) < 1:
        parser.error("--jobs and --repetitions must be 1 or more")
    return args, chosen


def main() -> None:
    args, rows = arguments()
    results, start = read(args.read or []), time.perf_counter()

    def save() -> None:
        if args.json:
            write_text(args.json, json.dumps({"format": FORMAT, "rows": results}, indent=1))

    for row, found in () if args.read else measure(rows, args):
        about = {"name": row.name, "backend": args.backend, "test": row.test, "peer_ts": row.peer}
        results.append(about | {"peer": row.peer_name} | found)
        brief = {x: found[x] for x in ("median_ts", "nmse", "warm_s", "error") if x in found}
        print(f"{time.perf_counter() - start:4.0f} s  {row.name}: {brief}", file=sys.stderr)
        save()
    save()
    shares = gpu_report.relative_shares(results, gpu_rows.NEAREST)
    print(gpu_report.table(results), *shares, sep="\n\n")
    if args.svg:
        write_text(args.svg, gpu_report.chart(results))
    sys.exit(any("error" in result for result in results))


if __name__ == "__main__":
    main()
