"""The process in which chat templates run: a line of JSON in, and a line out.

Jinja's sandbox keeps a template from Python, but not from looping for ever or filling the memory.
Only a process can be stopped in the middle of either. It imports nothing of ggpy, to start quickly.
"""

import contextlib
import faulthandler
import gc
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

MOST_BYTES = 2 << 30
LONGEST_TEXT = 1 << 27


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller
    with contextlib.suppress(ImportError, OSError, ValueError):  # not every system has the limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    render = _load_render()

    for line in sys.stdin.buffer:
        arguments, seconds = json.loads(line)
        # Its thread needs no interpreter lock, and so ends even one long multiplication.
        faulthandler.dump_traceback_later(seconds, exit=True)
        reply = _reply(render, arguments)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


def _load_render() -> Callable[..., dict[str, Any]]:
    path = os.path.join(os.path.dirname(__file__), "jinja.py")
    spec = importlib.util.spec_from_file_location("ggpy_jinja", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    gc.disable()  # imports leave no garbage
    spec.loader.exec_module(module)
    gc.freeze()
    gc.enable()
    return module.render


def _reply(render: Callable[..., dict[str, Any]], arguments: list[Any]) -> dict[str, Any]:
    try:
        reply = render(*arguments)
    except MemoryError:
        return {"error": f"it needs more than {MOST_BYTES >> 30} GiB"}
    except Exception as error:  # a template is a program, and may fail in any way
        return {"error": str(error)[:1000]}
    if len(reply["text"]) > LONGEST_TEXT:
        return {"error": f"it gave more than {LONGEST_TEXT:,} characters"}
    return reply


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    serve()
