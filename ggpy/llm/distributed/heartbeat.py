"""Heartbeats, which tell a frozen worker from a slow one.

A thread in each worker increments a counter in the cluster's key-value store every second. A call
to the actor would not work, since it would queue behind the stage's steps.
"""

import contextlib
import itertools
import threading
import time

INTERVAL_SECONDS = 1.0
MOST_MISSED = 30
MOST_MISSED_AT_FIRST = 300  # a worker's imports may come from a slow disk
_NAMESPACE = b"ggpy"


def start(key: str) -> None:
    """Beat until this process ends."""
    from ray.exceptions import RayError
    from ray.experimental.internal_kv import _internal_kv_put

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(RayError):  # the head may be back by the next one
                _internal_kv_put(key, str(count), namespace=_NAMESPACE)
            time.sleep(INTERVAL_SECONDS)

    threading.Thread(target=beat, name="ggpy-heartbeat", daemon=True).start()


def forget(keys: list[str]) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    for key in keys:
        _internal_kv_del(key, namespace=_NAMESPACE)


class Listener:
    """Counts its own polls rather than time, so a suspended driver does not blame a worker."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        self._heard: list[tuple[bytes | None, int]] = [(None, 0)] * len(keys)

    def silent(self) -> tuple[int, float] | None:
        """Call it once a beat. Returns the first worker that timed out, and after how long."""
        from ray.experimental.internal_kv import _internal_kv_get

        for at, (key, (last, missed)) in enumerate(zip(self._keys, self._heard)):
            beat = _internal_kv_get(key, namespace=_NAMESPACE)
            missed = missed + 1 if beat == last else 0
            self._heard[at] = beat, missed
            if missed >= (MOST_MISSED_AT_FIRST if beat is None else MOST_MISSED):
                return at, missed * INTERVAL_SECONDS
        return None
