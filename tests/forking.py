"""Running a check in a forked child."""

import os
import signal
import traceback
import warnings

import pytest


def passes_in_a_fork(check):
    """Whether `check` returns a true value there. A child that hangs is ended, and fails."""
    if not hasattr(os, "fork"):
        pytest.skip("this system cannot fork")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            os._exit(not check())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
