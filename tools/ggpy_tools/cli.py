"""The `ggpy` command."""

import contextlib
import io
import os
import sys
from typing import TYPE_CHECKING, Annotated

from ggpy_tools.console import terminal
from ggpy_tools.console.quoting import for_terminal
from ggpy_tools.console.signals import exiting_on_signals

if TYPE_CHECKING:
    import typer


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: with 1 for a `gg.Error`, 2 for wrong usage, 130 for Ctrl-C."""
    if sys.stdout is None:
        sys.exit("ggpy: stdout is closed")
    terminal.set_encodings()
    try:
        with exiting_on_signals():
            _dispatch(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:  # such as a full disk under stdout
        # Python flushes once more as it exits, and would complain then.
        with contextlib.suppress(io.UnsupportedOperation):
            output = sys.stdout.fileno()
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        sys.exit(1 if isinstance(error, BrokenPipeError) else _one_line(str(error)))


def application() -> "typer.Typer":
    # Imported here, so that Ctrl-C during the imports is quiet too.
    import typer

    import ggpy as gg
    from ggpy_tools.commands import bench, convert, devices, explain, ops, run, testops, tune
    from ggpy_tools.commands.batch import batch
    from ggpy_tools.commands.groups import expanded
    from ggpy_tools.commands.perplexity import perplexity

    app = typer.Typer(
        help="Run, time and inspect models, and test ggpy's backends.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def show_version(wanted: bool) -> None:
        if wanted:
            print(f"ggpy {gg.__version__}")
            raise typer.Exit

    @app.callback()
    def common(
        version: Annotated[
            bool, typer.Option("--version", callback=show_version, help="Show the version.")
        ] = False,
    ) -> None:
        pass

    commands = (
        run.run,
        batch,
        bench.bench,
        explain.explain,
        perplexity,
        convert.convert,
        testops.test_ops,
        ops.ops,
        tune.tune,
        devices.devices,
    )
    for command in commands:
        app.command()(terminal.guarded(expanded(command)))
    return app


def _dispatch(arguments: list[str] | None) -> None:
    import ggpy as gg

    try:
        application()(arguments, prog_name="ggpy")
    except gg.Error as error:
        sys.exit(_one_line(f"{type(error).__name__}: {error}"))
    except MemoryError as error:
        sys.exit(_one_line(f"out of memory. {error}"))
    finally:
        sys.stdout.flush()  # a closed pipe must show itself while `main` can catch it


def _one_line(message: str) -> str:
    """Messages quote files, which may hold line breaks and terminal codes."""
    return "ggpy: " + for_terminal(message)
