"""How far results lie from what was expected."""

import numpy as np


def nmse(actual, expected):
    """The squared error over the squared reference. A NaN makes it NaN, which passes no limit."""
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    error = np.square(actual - expected).sum()
    return error / np.square(expected).sum() if error else 0.0
