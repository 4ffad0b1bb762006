"""Starts the process that runs chat templates (`worker.py`), and exchanges messages with it."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any


class Worker:
    """Starts on first use, and again after a template has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, arguments: list[Any], seconds: float) -> dict[str, Any]:
        """What `render` in jinja.py returns for these arguments, or an "error"."""
        request = json.dumps([arguments, seconds]).encode() + b"\n"
        with self._lock:
            reply, start = b"", time.monotonic()
            try:
                reply = self._exchange(request)
            except OSError as error:
                return {"error": f"its process could not be used: {error}"}
            finally:
                if not reply:  # after Ctrl-C too, or the next caller would get this reply
                    self.close()
        if reply:
            return json.loads(reply)
        is_late = time.monotonic() - start >= seconds
        return {"error": f"it did not end in {seconds} s" if is_late else "its process died"}

    def start(self) -> None:
        """Start it ahead of its first use, without waiting. `ask` reports any failure."""
        with self._lock, contextlib.suppress(OSError):
            self._running()

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            script = Path(__file__).with_name("worker.py")
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        return self._process

    def _exchange(self, request: bytes) -> bytes:
        process = self._running()
        assert process.stdin
        assert process.stdout
        process.stdin.write(request)
        process.stdin.flush()
        reply = process.stdout.readline()
        return reply if reply.endswith(b"\n") else b""

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def disown(self) -> None:
        """For a forked child. The worker ends when its input closes, so a child lets go of it."""
        process, self._process, self._lock = self._process, None, threading.Lock()
        if process:
            pipe: Any
            for pipe in (process.stdin, process.stdout):
                pipe.raw.close()  # a buffer may be locked, or hold half of the parent's request
            process.returncode = 0  # it is not ours to wait for


worker = Worker()
atexit.register(worker.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=worker.disown)
