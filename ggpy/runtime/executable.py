"""A schedule that is bound to its devices, and runs under their locks."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ggpy.graph.dims import Sizes
from ggpy.graph.limits import NeedsExact
from ggpy.graph.state import State
from ggpy.graph.tensor import Tensor
from ggpy.runtime.binding import Bound
from ggpy.runtime.budget import Budget
from ggpy.runtime.call import Call, Delivery, varying
from ggpy.runtime.offload import Offload
from ggpy.runtime.reports.profile import Profile, profile
from ggpy.runtime.scheduled import Schedule
from ggpy.system.interrupts import Uninterrupted


class Executable:
    def __init__(
        self,
        schedule: Schedule,
        budget: Budget,
        inputs: Mapping[str, Tensor],
        masks: Mapping[str, bool],
    ) -> None:
        self.schedule, self.inputs, self._masks = schedule, inputs, masks
        self.bound = Bound(schedule, budget)
        places = schedule.places
        self._states = [(x.contents, b) for x, b in places.items() if isinstance(x, State)]
        backends = sorted(set(places.values()), key=lambda backend: backend.lock_order)
        self._locks = [backend.lock for backend in backends]
        self._varying = varying(limit.values for limit in schedule.graph.limits)
        self.offload: Offload | None = None
        self.streaming: Executable | None = None  # takes the calls in which `offload` pays

    def chosen(self, sizes: Sizes) -> "Executable":
        if self.streaming and self.offload and self.offload.pays(sizes):
            return self.streaming
        return self

    def call(self, sizes: Sizes) -> Call:
        return Call(self.schedule, self.bound, self.inputs, self._masks, sizes, self._varying)

    def prepare(self) -> None:
        if not self.bound.is_recorded:
            self._lock()
            try:
                self.bound.recordings()
            finally:
                self._unlock()
        if self.streaming:
            self.streaming.prepare()

    def run(self, call: Call, inputs: Mapping[str, Any], delivery: Delivery) -> list[Any]:
        values = call.inputs.accept(inputs)
        with Uninterrupted():
            self._lock()
            try:
                return call.run(values, delivery)
            finally:
                self._unlock()

    def profile(self, call: Call, inputs: Mapping[str, Any] | None, repeats: int) -> Profile:
        with contextlib.ExitStack() as undo:
            self._lock()
            undo.callback(self._unlock)
            for state in self.schedule.graph.updates:
                undo.callback(state.write, state.read())
            if inputs is not None:
                with contextlib.suppress(NeedsExact):
                    self.run(call, inputs, "fetch")
            return profile(self.bound, call.sizes, repeats)

    def _lock(self) -> None:
        """Take the backends' locks, with every state on this plan's backend for it."""
        while True:
            for lock in self._locks:
                lock.acquire()
            for contents, backend in self._states:
                if contents.holder is not backend:
                    break
            else:
                return
            self._unlock()  # a move waits for the state's holder
            for contents, backend in self._states:
                contents.move_to(backend)

    def _unlock(self) -> None:
        for lock in self._locks:
            lock.release()
