"""Starting the process that holds libggml, and calling it."""

import itertools
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any

from ggpy.errors import BackendError

VARIABLE = "GGPY_GGML_LIB"
_SERVER = Path(__file__).with_name("server.py")
_numbers = itertools.count()


def libraries() -> tuple[str, ...]:
    """The folder, and the paths of libggml-base and libggml in it."""
    if not (folder := os.environ.get(VARIABLE)):
        raise BackendError(f"ggml: set {VARIABLE} to the folder that holds libggml")
    paths = [Path(folder).absolute()]
    for stem in ("ggml-base", "ggml"):
        names = (f"lib{stem}.so", f"lib{stem}.so.0", f"lib{stem}.dylib", f"{stem}.dll")
        found = [paths[0] / name for name in names if (paths[0] / name).is_file()]
        if not found:
            raise BackendError(f"ggml: there is no lib{stem} in {folder}, which {VARIABLE} names")
        paths.append(found[0])
    return tuple(map(str, paths))


class Handle:
    """Names an allocation or a graph, which is freed with it. It dies with its process."""

    def __init__(self, process: "_Process") -> None:
        self.process, self.number = process, next(_numbers)
        weakref.finalize(self, process.unused.append, self.number)


class _Process:
    def __init__(self, paths: tuple[str, ...]) -> None:
        self.owner = os.getpid()
        self.unused: list[int] = []
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  (`stop` closes it)
        self._child: Any = subprocess.Popen(
            [sys.executable, "-I", "-S", _SERVER, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # which would start a debugger
        )
        self.stop = weakref.finalize(self, _stop, self._child, self._log, self.owner)

    def request(self, method: str, *arguments: Any) -> Any:
        unused = [self.unused.pop() for _ in range(len(self.unused))]
        logged = os.fstat(self._log.fileno()).st_size
        try:
            pickle.dump((unused, method, arguments), self._child.stdin, protocol=5)
            self._child.stdin.flush()
            error, result = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise BackendError(self._last_words(logged)) from None
        except BaseException:  # after Ctrl-C, the next reply would be to this request
            self.stop()
            raise
        if error:
            raise BackendError(f"ggml: {error}")
        return result

    def _last_words(self, start: int) -> str:
        code = self._child.wait()
        self._log.seek(start)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self.stop()
        cause = signal.strsignal(-code) if code < 0 else f"status {code}"
        said = re.sub(r"^\S*[/\\](?=[\w.-]+:\d+: )", "", lines[-1]) if lines else ""
        return f"ggml stopped ({cause}): {said}".removesuffix(": ")


def _stop(child: Any, log: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:
        child.kill()
        child.communicate()
        log.close()


class Client:
    """A process with a device of ggml's open. It starts on first use, and again after a crash."""

    def __init__(self, paths: tuple[str, ...], device: str | None = None) -> None:
        self._paths, self._device = paths, device
        self._process: _Process | None = None
        self._lock = threading.RLock()

    def _running(self) -> _Process:
        process = self._process
        if process is None or not process.stop.alive or process.owner != os.getpid():
            process = _Process(self._paths)
            if self._device:
                process.request("open", self._device)
            self._process = process
        return process

    def __call__(self, method: str, *arguments: Any) -> Any:
        """Call a method of `server.Library`."""
        with self._lock:
            return self._running().request(method, *arguments)

    def create(self, method: str, *arguments: Any) -> Handle:
        with self._lock:
            handle = Handle(self._running())
            self(method, handle.number, *arguments)
            return handle

    def number(self, handle: Handle) -> int:
        with self._lock:
            if handle.process is not self._running():
                raise BackendError("ggml: this memory was lost with the process that held it")
            return handle.number
