"""The table of translations."""

from collections.abc import Callable

import ggpy as gg
from ggpy.graph.op import AnyOp
from ggpy_ggml.program import Program, Value

Translation = Callable[[Program, gg.Tensor], Value | None]
"""Returns the op's result, unless it has copied that out itself. It may `refuse` the node."""

TRANSLATIONS: dict[AnyOp, Translation] = {}


def translates(*ops: AnyOp) -> Callable[[Translation], Translation]:
    def enter(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(ops, translation))
        return translation

    return enter
