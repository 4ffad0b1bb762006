"""A backend that has only the simplest ops."""

import ggpy as gg
from ggpy_numpy.backend import interpreter


class Primitives(gg.HostBackend):
    registry = gg.Registry()
    registry.runs(gg.add, gg.sub, gg.mul, gg.div, gg.neg, gg.abs, gg.floor, kernel=interpreter)
    registry.runs(gg.sqrt, gg.exp, gg.log, gg.sin, gg.cos, gg.tanh, kernel=interpreter)
    registry.runs(gg.less, gg.equal, gg.where, gg.cast, gg.cont, gg.concat, kernel=interpreter)
    registry.runs(gg.get_rows, gg.set_rows, gg.sum_rows, gg.max_rows, kernel=interpreter)
    registry.runs(gg.mul_mat, kernel=interpreter)


primitives = Primitives("primitives")
