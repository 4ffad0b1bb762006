"""The results of `ggpy test-ops` as they come: for a reader, as CSV, or as SQL."""

import csv
import datetime
import math
import sys
from collections import Counter
from typing import Any

from ggpy_tools.conformance.as_tests import repeating_command
from ggpy_tools.conformance.result import Result, Speed
from ggpy_tools.conformance.workers import Settings
from ggpy_tools.console.quoting import for_csv, for_sql, for_terminal

COLUMNS = {
    # test-backend-ops' columns, in its order
    "backend_name": "TEXT",
    "op_name": "TEXT",
    "op_params": "TEXT",
    "test_mode": "TEXT",
    "supported": "INTEGER",
    "error_message": "TEXT",
    "backend_reg_name": "TEXT",
    # ours
    "passed": "INTEGER",
    "seed": "INTEGER",
    "nmse": "REAL",
    "nmse_limit": "REAL",
    "time_us": "REAL",
    "unfused_time_us": "REAL",
    "bandwidth_gb_s": "REAL",
    "flops": "REAL",
    "share_of_limit": "REAL",
    "n_runs": "INTEGER",
    "device_description": "TEXT",
    "test_time": "TEXT",
}


class Console:
    """A line for each case, and the totals."""

    def start(self, settings: Settings, description: str) -> None:
        self.settings, self.description = settings, description
        self.counts: Counter[bool | None] = Counter()
        self.unsupported = 0
        self.begin()

    def begin(self) -> None:
        print(f"Backend {self.settings.backend}: {for_terminal(self.description)}".rstrip(": "))

    def add(self, result: Result) -> None:
        self.counts[result.passed] += result.supported
        self.unsupported += not result.supported
        self.show(result)
        sys.stdout.flush()

    def show(self, result: Result) -> None:
        print(f"  {result.name}: {_verdict(result)}")
        if result.failed:
            print(f"    repeat: {repeating_command(result, self.settings)}")

    def summary(self) -> str:
        passed, failed = self.counts[True], self.counts[False]
        done = {
            "test": f"{passed}/{passed + failed} tests passed",
            "perf": f"{passed}/{passed + failed} cases timed",
            "support": f"{self.counts[None]} cases supported",
        }[self.settings.mode]
        verdict = "FAIL" if failed else "OK"
        return (
            f"Backend {self.settings.backend}: {verdict}, {done}, {self.unsupported} not supported"
        )

    def finish(self) -> None:
        print(self.summary())


def _verdict(result: Result) -> str:
    message = for_terminal(result.message)
    if not result.supported:
        return f"not supported [{message}]"
    if result.failed:
        return f"FAIL {message}"
    if not isinstance(result, Speed):
        return "OK" if result.passed else f"supported [{message}]".removesuffix(" []")
    time = f"{result.seconds * 1e6:.2f} us"
    if result.unfused_seconds:
        time += f" (unfused {result.unfused_seconds * 1e6:.2f})"
    bandwidth, flops = (amount / result.seconds / 1e9 for amount in (result.nbytes, result.flops))
    return f"{time}, {bandwidth:.1f} GB/s, {flops:.1f} GFLOP/s, {result.share:.0%} of the limit"


class _Table(Console):
    """Stdout holds rows alone; failures and totals go to stderr."""

    def begin(self) -> None:
        self.time = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def show(self, result: Result) -> None:
        cells = self._cells(result)
        self.write([cells.get(column) for column in COLUMNS])
        if result.failed:
            command = repeating_command(result, self.settings)
            print(f"{result.name}: {_verdict(result)}\n  repeat: {command}", file=sys.stderr)

    def write(self, row: list[Any]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        print(self.summary(), file=sys.stderr)

    def _cells(self, result: Result) -> dict[str, Any]:
        cells = {
            "backend_name": result.backend,
            "op_name": result.subject,
            "op_params": result.params,
            "test_mode": self.settings.mode,
            "supported": int(result.supported),
            "error_message": for_terminal(result.message),
            "backend_reg_name": result.backend.partition(":")[0],
            "passed": None if result.passed is None else int(result.passed),
            "seed": self.settings.seed,
            "nmse": result.nmse,
            "nmse_limit": result.limit,
            "device_description": self.description,
            "test_time": self.time,
        }
        if isinstance(result, Speed):
            cells |= {
                "time_us": result.seconds * 1e6,
                "unfused_time_us": result.unfused_seconds and result.unfused_seconds * 1e6,
                "bandwidth_gb_s": result.nbytes / result.seconds / 1e9,
                "flops": result.flops / result.seconds,
                "share_of_limit": result.share,
                "n_runs": result.runs,
            }
        return cells


class Csv(_Table):
    def __init__(self) -> None:
        self._writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
        self._writer.writerow(COLUMNS)

    def write(self, row: list[Any]) -> None:
        self._writer.writerow(for_csv(cell) if isinstance(cell, str) else cell for cell in row)


class Sql(_Table):
    def __init__(self) -> None:
        columns = ",\n".join(f"  {name} {kind}" for name, kind in COLUMNS.items())
        print(f"CREATE TABLE IF NOT EXISTS test_backend_ops (\n{columns}\n);\n")

    def write(self, row: list[Any]) -> None:
        values = ", ".join(map(_sql_value, row))
        print(f"INSERT INTO test_backend_ops ({', '.join(COLUMNS)}) VALUES ({values});")


def _sql_value(cell: Any) -> str:
    if isinstance(cell, str):
        return for_sql(cell)
    return "NULL" if cell is None or not math.isfinite(cell) else str(cell)
