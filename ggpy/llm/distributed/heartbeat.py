"""Tells a worker that has stopped from one that is slow.

A thread of each worker counts the seconds into the cluster's key-value store, whatever its stage
is doing. A call to the actor could not do that, as it would queue behind the stage's work.
"""

import contextlib
import itertools
import os
import threading
import time

SECONDS_A_BEAT = 1.0
MOST_MISSED = 30
MOST_MISSED_AT_FIRST = 300  # a worker's imports may come from a slow disk
_NAMESPACE = b"ggpy"


def new_keys(count: int) -> list[str]:
    return [f"heartbeat-{os.urandom(8).hex()}" for _ in range(count)]


def start(key: str) -> None:
    """Beat until this process ends."""
    from ray.exceptions import RayError
    from ray.experimental.internal_kv import _internal_kv_put

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(RayError):  # the head may be back by the next one
                _internal_kv_put(key, str(count), namespace=_NAMESPACE)
            time.sleep(SECONDS_A_BEAT)

    threading.Thread(target=beat, name="ggpy-heartbeat", daemon=True).start()


def forget(keys: list[str]) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    for key in keys:
        _internal_kv_del(key, namespace=_NAMESPACE)


class Listener:
    """It counts its own calls and not the clock, so a driver that was suspended blames nobody."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        self._heard: list[tuple[bytes | None, int]] = [(None, 0)] * len(keys)

    def silent(self) -> tuple[int, float] | None:
        """Call it once a beat. Returns the first worker that is given up, and after how long."""
        from ray.experimental.internal_kv import _internal_kv_get

        for at, (key, (last, missed)) in enumerate(zip(self._keys, self._heard)):
            beat = _internal_kv_get(key, namespace=_NAMESPACE)
            missed = missed + 1 if beat == last else 0
            self._heard[at] = beat, missed
            if missed >= (MOST_MISSED_AT_FIRST if beat is None else MOST_MISSED):
                return at, missed * SECONDS_A_BEAT
        return None
