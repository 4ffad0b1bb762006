"""Escapes names and messages, so that they stay text in each format that the commands write."""

import re


def for_terminal(text: str) -> str:
    """One line, with no terminal codes."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def for_csv(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def for_sql(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", " ") + "'"


def for_markdown(text: str) -> str:
    # An underscore inside a word is plain already, and every op's name has one.
    return re.sub(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", for_terminal(text))
