"""A plain command line means what Typer takes it to mean, and any other is left to Typer."""

import functools

import pytest

from ggpy_tools import cli
from ggpy_tools.commands import plain_flags, run
from ggpy_tools.commands.groups import expanded

COMMAND = expanded(run.run)


@pytest.mark.parametrize(
    "line",
    [
        "-m a",
        "--model=a=b -p b -n -1 --temp 0.5 --top-k 3 --raw --no-fuse -s 7 -c 0",
        "-m a -f - --precision exact --budget cpu=1G --budget=cuda=2G -t 2 --min-p 1 --ray local",
        "-m a -r b -r c -l 5-inf -j {} -jf d --presence-penalty -1 --spec-type draft-mtp -md e",
    ],
)
def test_a_plain_line_gives_typers_arguments(line):
    seen = {}
    spy = functools.wraps(COMMAND)(lambda **flags: seen.update(flags))
    cli.application({"run": spy})(["run", *line.split()], standalone_mode=False)
    assert repr(sorted(plain_flags.read(COMMAND, line.split()).items())) == repr(
        sorted(seen.items())
    )


@pytest.mark.parametrize(
    "rest",
    [
        *("-h", "word", "--unknown 1", "-m b", "-n", "-n5", "-n -2", "-n 1.5", "-t 0", "-p -n"),
        *("--raw=1", "--precision EXACT", "--temp nan", "-n \N{ARABIC-INDIC DIGIT ONE}", "-- -n 1"),
    ],
)
def test_any_other_line_is_left_to_typer(rest):
    assert plain_flags.read(COMMAND, ["-m", "a", *rest.split()]) is None


@pytest.mark.parametrize(
    ("line", "named"), [("-p a", "--model"), ("-m a -p a --ray x", "--stages")]
)
def test_wrong_usage_is_reported_by_typer(capsys, line, named):
    with pytest.raises(SystemExit) as end:
        cli.main(["run", *line.split()])
    assert end.value.code == 2 and named in capsys.readouterr().err
