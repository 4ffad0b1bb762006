"""The Plan: a compiled graph, ready to be called."""

import functools
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ggpy.errors import Error
from ggpy.graph import arrays
from ggpy.graph.dims import AT_THE_BOUNDS, Sizes
from ggpy.graph.limits import NeedsExact
from ggpy.graph.tensor import Boolean, Tensor
from ggpy.runtime.binding import KEPT_SIZES
from ggpy.runtime.call import Call, Delivery
from ggpy.runtime.dims import Dims
from ggpy.runtime.executable import Executable
from ggpy.runtime.inputs import check_names
from ggpy.runtime.outputs import Results
from ggpy.runtime.reports.dot import to_dot
from ggpy.runtime.reports.explain import explain
from ggpy.runtime.reports.plan_page import plan_page
from ggpy.runtime.reports.profile import Profile
from ggpy.runtime.scheduled import ScheduledSpan
from ggpy.system.files import write_text
from ggpy.wording import counted

KEPT_EXECUTABLES = 16
"""For so many sizes, a plan with fixed shapes keeps its spans and their memory."""

_shape = operator.attrgetter("shape")


class _Sized(NamedTuple):
    executable: Executable
    call: Call
    sizes: Sizes


class Plan:
    """Call it with the inputs by name. `steps` lists what runs, and `inputs` what it takes."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        dims: Dims,
        general: Executable | None,
        specialise: Callable[[Sizes], Executable] | None,
        results: Results,
        exact: "Callable[[], Plan] | None" = None,
    ) -> None:
        """`general` serves all sizes but degenerate ones, and `specialise` builds for one.

        `exact` builds the plan for the calls whose values a fast form cannot take.
        """
        self._exact = exact and functools.cache(exact)
        self.inputs = {name: Boolean(x) if x.boolean else x for name, x in inputs.items()}
        self._dims, self._general, self._specialise = dims, general, specialise
        self._results = results
        self._names = [str(x.name) for x in dims.inputs]
        self._contents = [x.contents for x in dims.states]
        self._kept: dict[Hashable, _Sized] = {}  # the least recently used first
        self._shown: Mapping[str, int] | None = None
        self._only = None if dims.by_name else self._sized(Sizes({}))

    def __repr__(self) -> str:
        inputs = ", ".join(self.inputs) or "nothing"
        return f"<Plan of {counted(len(self.steps), 'span')}, taking {inputs}>"

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a plan holds a device's memory and kernels, so it cannot be pickled or copied; "
            "pickle or copy its outputs and updates, and compile those"
        )

    def __call__(self, /, **inputs: Any) -> Any:
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any] | None = None, device: bool = False) -> Any:
        """The outputs, as arrays of the caller's own; with `device`, left where they were made.

        A call that fails a check, of its inputs or of what it computes, changes no state.
        """
        return self._results.of(self._run(inputs, "export" if device else "fetch"))

    def start(self, inputs: Mapping[str, Any] | None = None) -> Callable[[], Any]:
        """`run`, without waiting for a GPU. The function waits for this call's outputs alone."""
        pending, results = self._run(inputs, "fetch_later"), self._results
        return lambda: results.of([x() if callable(x) else x for x in pending])

    def _run(self, inputs: Mapping[str, Any] | None, delivery: Delivery) -> list[Any]:
        inputs = {} if inputs is None else inputs
        if (sized := self._only) is None:
            inputs = self._with_shapes(inputs)
            sized = self._sized_for(inputs)
        try:
            return sized.executable.run(sized.call, inputs, delivery)
        except NeedsExact:
            assert self._exact
        return self._exact()._run(inputs, delivery)

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether each size of its dims is scheduled and compiled by itself."""
        return self._general is None or not self._dims.by_name

    @property
    def dims(self) -> dict[str, int]:
        """The bound of each of its dims, by name."""
        return {name: dim.high for name, dim in self._dims.by_name.items()}

    def at(self, /, **sizes: int) -> "Plan":
        """The same plan, but `steps`, `explain` and `profile` speak of these sizes."""
        self._dims.named(sizes)
        plan = object.__new__(Plan)
        vars(plan).update(vars(self), _shown=sizes)
        return plan

    def prepare(self) -> None:
        """Allocate now what the next call would, as a plan does again after its memory has moved.

        A plan with fixed shapes is built for the sizes of `at`.
        """
        (self._general or self._described().executable).prepare()

    @property
    def steps(self) -> Sequence[ScheduledSpan]:
        if self._general and not self._shown:
            return self._general.chosen(AT_THE_BOUNDS).schedule.spans
        executable, _, sizes = self._described()
        return executable.schedule.at(sizes)

    def explain(self) -> str:
        """Each span with its estimated time, each refused match, and what each device holds."""
        sizes = self._dims.named(self._shown or {})
        executable = (self._general or self._described().executable).chosen(sizes)
        offload = executable.offload.described(sizes) if executable.offload else None
        return explain(self.steps, executable.bound.usage, sizes.dims, offload)

    def to_dot(self) -> str:
        """The graph for Graphviz: a coloured box for each span, with repeated layers folded."""
        return to_dot(self.steps)

    def to_html(self, path: str | os.PathLike[str] | None = None, *, title: str = "Plan") -> str:
        """The spans as a page that needs no other file. With `path`, it is also written there."""
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"to_html: path names the page's file; got a {type(path).__name__}")
        page = plan_page(self.steps, title, self.explain().splitlines()[-1])
        if path is not None:
            write_text(path, page)
        return page

    def profile(
        self,
        path: str | os.PathLike[str] | None = None,
        inputs: Mapping[str, Any] | None = None,
        repeats: int = 10,
    ) -> Profile:
        """Time each span, and write a Perfetto trace to `path`. States keep their values.

        Without `inputs` it runs on those of the last call, or on zeros.
        """
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"profile: path names the trace's file; got a {type(path).__name__}")
        if not isinstance(repeats, int) or repeats < 1:
            raise Error(f"profile: repeats must be an integer of at least 1; got {repeats!r}")
        if inputs is not None and self._only is None:
            inputs = self._with_shapes(inputs)
            sized = self._sized_for(inputs)
        else:
            latest = None if self._shown else next(reversed(self._kept.values()), None)
            sized = latest or self._described()
        measured = sized.executable.profile(sized.call, inputs, repeats)
        if path is not None:
            measured.save(path)
        return measured

    def _described(self) -> _Sized:
        if self._only:
            return self._only
        sizes = self._dims.named(self._shown or {})
        shapes = tuple(sizes.within(x.shape) for x in (*self._dims.inputs, *self._dims.states))
        return self._kept.get(shapes) or self._keep(shapes, self._sized(sizes))

    def _with_shapes(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The inputs, with an array in place of each value that gives a dim and is none."""
        check_names(inputs, self.inputs)
        for name in self._names:
            if type(value := inputs[name]) is not np.ndarray and not arrays.is_on_a_device(value):
                inputs = {**inputs, name: arrays.as_numbers(f"input {name!r}", value)}
        return inputs

    def _sized_for(self, inputs: Mapping[str, Any]) -> _Sized:
        shapes = (
            *(tuple(inputs[name].shape) for name in self._names),
            *map(_shape, self._contents),
        )
        if (sized := self._kept.pop(shapes, None)) is None:
            leaves = (*self._dims.inputs, *self._dims.states)
            sized = self._sized(self._dims.of_call(dict(zip(leaves, shapes))))
        return self._keep(shapes, sized)

    def _keep(self, shapes: Hashable, sized: _Sized) -> _Sized:
        kept = self._kept
        kept[shapes] = sized
        if len(kept) > (KEPT_SIZES if self._general else KEPT_EXECUTABLES):
            kept.pop(list(kept)[0], None)  # noqa: RUF015  (another thread may change it)
        return sized

    def _sized(self, sizes: Sizes) -> _Sized:
        executable = self._general
        if executable is None or self._dims.is_degenerate(sizes):
            assert self._specialise
            executable = self._specialise(sizes)
        executable = executable.chosen(sizes)
        return _Sized(executable, executable.call(sizes), sizes)
