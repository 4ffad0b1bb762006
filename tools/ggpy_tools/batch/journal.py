"""The results so far, in an SQLite file from which a killed job resumes."""

import contextlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy_tools.batch.identity import AnotherJobError, check_same
from ggpy_tools.batch.job import Result

VERSION = 3  # SQLite's user_version
_MARK = int.from_bytes(b"ggpy")  # its application_id


class Journal:
    """Each result is committed as it comes, with its row's line as the key."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM results").fetchone()[0])

    def __contains__(self, line: int) -> bool:
        found = self._database.execute("SELECT 1 FROM results WHERE line = ?", (line,))
        return found.fetchone() is not None

    def add(self, line: int, result: Result) -> None:
        self._database.execute("INSERT INTO results VALUES (?, ?)", (line, json.dumps(result)))

    def __iter__(self) -> Iterator[tuple[int, Result]]:
        return self.between(0, None)

    def between(self, after: int, before: int | None) -> Iterator[tuple[int, Result]]:
        query = "SELECT * FROM results WHERE line > ? AND line < ? ORDER BY line"
        for line, result in self._database.execute(query, (after, before or 1 << 62)):
            yield line, json.loads(result)


Identity = dict[str, Any]
Upgrader = Callable[[int, Identity, Identity, Journal], Iterable[int]]
"""From an earlier version, a job's identity then and now, and the results, to the lines that
must be computed again. It raises `AnotherJobError` if the job is not the same."""


@contextlib.contextmanager
def open_journal(path: Path | None, identity: Identity, upgrade: Upgrader) -> Iterator[Journal]:
    """Held by one job at a time, and deleted if all goes well. Without a path it is temporary."""
    needless = False
    try:
        connection = sqlite3.connect(path or "", timeout=0, isolation_level=None)
        with contextlib.closing(connection) as database:
            _prepare(database, path, identity, upgrade)
            journal = Journal(database)
            try:
                yield journal
                needless = True
            finally:
                needless = needless or not len(journal)
    except AnotherJobError as error:
        raise gg.FileError(
            f"{path}: this job was begun with {error}; go on with that, "
            "or delete this file to start afresh"
        ) from None
    except (sqlite3.Error, json.JSONDecodeError) as error:
        raise gg.FileError(f"{path or 'the temporary folder'}: {_explain(error)}") from error
    finally:
        if path and needless:
            path.unlink(missing_ok=True)


def _prepare(
    database: sqlite3.Connection, path: Path | None, identity: Identity, upgrade: Upgrader
) -> None:
    def ask(query: str) -> Any:
        return database.execute(query).fetchone()[0]

    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # the system frees it if the job is killed
    is_new = not ask("SELECT count(*) FROM sqlite_master")
    if not is_new and ask("PRAGMA application_id") != _MARK:
        raise gg.FileError(f"{path}: not the progress of a batch job; move it away")
    version = VERSION if is_new else ask("PRAGMA user_version")
    if not 1 <= version <= VERSION:
        raise gg.FileError(f"{path}: it has version {version}, and this ggpy reads 1 to {VERSION}")
    # A commit then costs no wait for the disk. A power cut may undo the last ones, but only whole.
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    with database:
        database.execute("BEGIN EXCLUSIVE")
        database.execute(f"PRAGMA application_id = {_MARK}")
        database.execute(f"PRAGMA user_version = {VERSION}")
        database.execute("CREATE TABLE IF NOT EXISTS job (name TEXT PRIMARY KEY, value TEXT)")
        database.execute(
            "CREATE TABLE IF NOT EXISTS results (line INTEGER PRIMARY KEY, result TEXT)"
        )
        if journal := Journal(database):
            stored = {name: json.loads(x) for name, x in database.execute("SELECT * FROM job")}
            # A bad row costs nothing to try again, and --ignore may have mended it.
            again = [line for line, result in journal if "error" in result]
            if version < VERSION:
                again += upgrade(version, stored, identity, journal)
            else:
                check_same(stored, identity)
            database.executemany("DELETE FROM results WHERE line = ?", zip(again))
        database.execute("DELETE FROM job")
        values = {name: json.dumps(value) for name, value in identity.items()}
        database.executemany("INSERT INTO job VALUES (?, ?)", values.items())


def _explain(error: Exception) -> str:
    match getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").split("_")[1]:
        case "BUSY":
            return "another job is writing the same output"
        case "CORRUPT" | "NOTADB" | "ERROR":
            return f"the job's progress is damaged ({error}); delete this file to start afresh"
        case _:
            return f"cannot be written: {error}"
