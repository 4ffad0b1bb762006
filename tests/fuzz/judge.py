"""What a damaged file may do."""

import time

import numpy as np

import ggpy as gg
from tests.fuzz.edits import Script

# The file is sound, and does not allow what the target goes on to ask.
REFUSED_CALLS = ("chat: this model has no", "context:", "rollback:")


def refuses(target, data, folder, seconds=None):
    """Whether the target refuses what the script makes. Anything but that or success raises."""
    start = time.process_time()
    try:
        with np.errstate(all="ignore"):  # damaged weights are numbers like any other
            target(Script(data))
    except gg.Error as error:
        if str(folder) not in str(error) and not str(error).startswith(REFUSED_CALLS):
            raise AssertionError("the error names no file") from error
        if seconds and time.process_time() - start > seconds:
            raise AssertionError(f"the refusal took more than {seconds} s") from error
        return True
    return False
