"""The results so far, in an SQLite file from which a killed job goes on."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ggpy as gg
from ggpy_tools.batch.job import Result

VERSION = 1  # SQLite's user_version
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
        for line, result in self._database.execute("SELECT * FROM results ORDER BY line"):
            yield line, json.loads(result)


@contextlib.contextmanager
def open_journal(path: Path | None, identity: dict[str, Any]) -> Iterator[Journal]:
    """Held by one job at a time, and deleted if all goes well. Without a path it is temporary."""
    needless = False
    try:
        connection = sqlite3.connect(path or "", timeout=0, isolation_level=None)
        with contextlib.closing(connection) as database:
            _prepare(database, path, identity)
            journal = Journal(database)
            try:
                yield journal
                needless = True
            finally:
                needless = needless or not len(journal)
    except (sqlite3.Error, json.JSONDecodeError) as error:
        raise gg.FileError(f"{path or 'the temporary folder'}: {_explain(error)}") from error
    finally:
        if path and needless:
            path.unlink(missing_ok=True)


def _prepare(database: sqlite3.Connection, path: Path | None, identity: dict[str, Any]) -> None:
    def ask(query: str) -> Any:
        return database.execute(query).fetchone()[0]

    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # the system frees it if the job is killed
    is_new = not ask("SELECT count(*) FROM sqlite_master")
    if not is_new and ask("PRAGMA application_id") != _MARK:
        raise gg.FileError(f"{path}: not the progress of a batch job; move it away")
    if not is_new and (version := ask("PRAGMA user_version")) != VERSION:
        raise gg.FileError(f"{path}: it has version {version}, and this ggpy reads {VERSION}")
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
        values = {name: json.dumps(value) for name, value in identity.items()}
        if not ask("SELECT EXISTS (SELECT 1 FROM results)"):
            database.executemany("INSERT OR REPLACE INTO job VALUES (?, ?)", values.items())
        for name, value in database.execute("SELECT * FROM job"):
            if not _agree(json.loads(value), identity.get(name)):
                was = f"{name} {value}" if name.startswith("--") else f"another {name}"
                raise gg.FileError(
                    f"{path}: this job was begun with {was}; go on with that, "
                    "or delete this file to start afresh"
                )


def _agree(stored: Any, ours: Any) -> bool:
    """Only the names on both sides count, as a later release may read more from a model."""
    are_tables = isinstance(stored, dict) and isinstance(ours, dict)
    if are_tables and (common := stored.keys() & ours.keys()):
        return all(_agree(stored[name], ours[name]) for name in common)
    return bool(stored == ours)


def _explain(error: Exception) -> str:
    match getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").split("_")[1]:
        case "BUSY":
            return "another job is writing the same output"
        case "CORRUPT" | "NOTADB" | "ERROR":
            return f"the job's progress is damaged ({error}); delete this file to start afresh"
        case _:
            return f"cannot be written: {error}"
