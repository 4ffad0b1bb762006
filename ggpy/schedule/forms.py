"""Choosing how one op runs: by the cheapest of its kernels, or by its alternative in plain ops.

A form names one such algorithm, as "recurrent" and "chunked" do for a recurrence.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

from ggpy.fusion.registry import Kernel
from ggpy.fusion.span import Span
from ggpy.graph.dims import AT_THE_BOUNDS
from ggpy.graph.op import Kind
from ggpy.runtime import cost, tuning
from ggpy.runtime.backend import Backend, Rates

DECOMPOSED = "decomposed"
"""The form of an op's alternative: the same result in plain ops."""
FORMS = ("recurrent", "chunked", DECOMPOSED)
"""A backend may name others."""

MARGIN = 1.03
"""How much quicker a later form must be, so that noise in the measurements chooses nothing."""


class Variant(NamedTuple):
    form: str | None
    kernel: Kernel | None  # None for the alternative
    seconds: float
    measured: bool = False


class Choice(NamedTuple):
    variant: Variant
    reason: str | None = None  # set if there was a choice of forms


class Forms:
    """The choices of one compile. Repeated layers are priced once."""

    def __init__(self) -> None:
        self._tuning = functools.cache(tuning.load)
        self._choices: dict[Hashable, list[Choice] | str] = {}

    def rates(self, backend: Backend) -> Rates:
        return self._tuning(backend).rates

    def choices(self, span: Span, backend: Backend) -> list[Choice] | str:
        """The variants to run an unfused span, best first, or the reason why there is none."""
        key = (backend, span.signature)
        if (choices := self._choices.get(key)) is None:
            choices = self._choices[key] = self._ranked(span, backend)
        return choices

    def _ranked(self, span: Span, backend: Backend) -> list[Choice] | str:
        variants, refusals = estimates(span, backend, self.rates(backend))
        if not variants:
            return [*refusals.values()][-1] if refusals else f"no kernel for {span.node.op.name}"
        if len(variants) == 1 and variants[0].form is None:
            return [Choice(variants[0])]
        variants = [self._measured(variant, span, backend) for variant in variants]
        forced = span.options.form
        # A kernel fuses with the row programs on both sides. A decomposition launches them too.
        amid_others = any(x.kind is not Kind.LEAF for x in span.inputs)
        extra_launches = 2 * self.rates(backend).launch * amid_others

        def rank(variant: Variant) -> tuple[bool, float]:
            not_forced = forced is not None and variant.form != forced
            seconds = variant.seconds + extra_launches * (variant.form == DECOMPOSED)
            return not_forced, seconds * (
                MARGIN if variant.form and variant is not variants[0] else 1
            )

        return [
            Choice(variant, _reason(variant, variants, refusals, forced))
            for variant in sorted(variants, key=rank)
        ]

    def _measured(self, variant: Variant, span: Span, backend: Backend) -> Variant:
        if variant.form is None:
            return variant
        known = self._tuning(backend)
        node = span.at(AT_THE_BOUNDS).node
        seconds = known.seconds(node, span.options.precision, variant.form, variant.seconds)
        return variant if seconds is None else variant._replace(seconds=seconds, measured=True)


def estimates(
    span: Span, backend: Backend, rates: Rates
) -> tuple[list[Variant], dict[str | None, str]]:
    """The variants that can run an unfused span, and why the other forms cannot."""
    variants, refusals = [], {}
    for kernel in backend.registry.ops.get(span.node.op, ()):
        if (refusal := kernel.refusal(span)) is None:
            variants.append(Variant(kernel.form, kernel, cost.seconds(span, kernel, rates)))
        else:
            refusals[kernel.form] = refusal
    # A kernel without a form, such as the reference's, always beats the alternative.
    # An alternative is written out for its number of tokens, so with dims it is a last resort.
    rivals = [variant for variant in variants if span.has_dims or not variant.form]
    competes = not rivals or span.options.form == DECOMPOSED
    if (alternative := span.node.op.alternative) and competes:
        work = alternative.work(span.at(AT_THE_BOUNDS).node)
        variants.append(Variant(DECOMPOSED, None, cost.of_work(work, rates)))
    return variants, refusals


def _reason(
    chosen: Variant, variants: list[Variant], refusals: dict[str | None, str], forced: str | None
) -> str | None:
    if chosen.form is None:
        return None
    times = [
        f"{variant.form or 'its kernel'} {variant.seconds * 1e6:.1f} us" for variant in variants
    ]
    source = "measured" if chosen.measured else "estimated"
    refused = [f"{form or 'its kernel'} refused: {why}" for form, why in refusals.items()]
    asked = ", as asked" if chosen.form == forced else ""
    return f"{chosen.form}{asked} ({'; '.join([f'{source}: ' + ', '.join(times), *refused])})"
