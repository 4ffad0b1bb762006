"""Fuzz the parsers with atheris: `python -m tests.fuzz [TARGET ...] --seconds 600`."""

import argparse
import logging
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

# Coverage of the rest would only slow the search.
with atheris.instrument_imports(include=["ggpy.formats", "ggpy.llm"]):
    from tests.fuzz.judge import refuses
    from tests.fuzz.targets import TARGETS

SCRIPT_BYTES = 64
LIMITS = [f"-max_len={SCRIPT_BYTES}", "-len_control=0", "-rss_limit_mb=1000", "-timeout=60"]


def fuzz(name, folder, flags):
    """libFuzzer ends the process."""
    logging.disable()
    corpus = folder / "corpus"
    corpus.mkdir()
    for seed in range(64):
        (corpus / str(seed)).write_bytes(random.randbytes(SCRIPT_BYTES))
    target = TARGETS[name](folder)
    flags = flags if Path(flags[-1]).is_file() else [*flags, str(corpus)]
    atheris.Setup([name, *LIMITS, *flags], lambda data: refuses(target, data, folder, seconds=1))
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--findings", type=Path, default=Path("build/fuzz"))
    parser.add_argument("--replay", help="run just this finding")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"no target is called {unknown.pop()}")
    args.findings.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.targets or TARGETS:
        flags = [f"-max_total_time={args.seconds}", f"-artifact_prefix={args.findings}/{name}-"]
        if args.inside:
            fuzz(name, args.inside, [*flags, args.replay] if args.replay else flags)
        with tempfile.TemporaryDirectory() as folder:
            own = ["--seconds", str(args.seconds), "--findings", args.findings, "--inside", folder]
            own += ["--replay", args.replay] if args.replay else []
            if subprocess.run([sys.executable, "-m", "tests.fuzz", name, *own]).returncode:
                failed.append(name)
    sys.exit(f"see {args.findings} for: {', '.join(failed)}" if failed else 0)


main()
