"""The process in which chat templates run: a line of JSON in, and a line out.

Jinja's sandbox keeps a template from Python, but not from looping for ever or filling the memory.
Only a process can be stopped in the middle of either. It imports nothing of ggpy, to start quickly.
"""

import contextlib
import faulthandler
import functools
import json
import re
import signal
import sys
import time
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import jinja2

MOST_BYTES = 2 << 30
LONGEST_TEXT = 1 << 27


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller
    with contextlib.suppress(ImportError, OSError, ValueError):  # not every system has the limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    import jinja2.sandbox  # noqa: F401  # now, as it is no part of a template's time

    for line in sys.stdin.buffer:
        source, values, seconds = json.loads(line)
        # Its thread needs no interpreter lock, and so ends even one long multiplication.
        faulthandler.dump_traceback_later(seconds, exit=True)
        reply = _reply(source, values)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


def _reply(source: str, values: dict[str, Any]) -> dict[str, str]:
    try:
        text = _compiled(source).render(values)
    except MemoryError:
        return {"error": f"it needs more than {MOST_BYTES >> 30} GiB"}
    except Exception as error:  # a template is a program, and may fail in any way
        return {"error": str(error)[:1000]}
    if len(text) > LONGEST_TEXT:
        return {"error": f"it gave more than {LONGEST_TEXT:,} characters"}
    return {"text": text}


@functools.lru_cache(16)
def _compiled(source: str) -> "jinja2.Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    # transformers' {% generation %} only marks text for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    return environment.from_string(source)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    serve()
