"""Prints results: first the answer and what to paste, then the tables, and last the notes, on stderr.

Users' text is never read as markup, and cannot send control codes to the terminal.
"""

import contextlib
import itertools
import json
import math
import os
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from simlab.core.errors import SimlabError
from simlab.core.notes import Note, briefly

Columns = Mapping[str, tuple[str, str]]  # Each column's key maps to its heading and its format.

PREDICTED_AND_MEASURED = {"predicted_speedup": ("predicted", ".2f"), "measured_speedup": ("measured", ".2f")}
VERDICTS = {"pays": "Speculate.", "open": "The verdict is open.", "loses": "Do not speculate."}

_WIDEST_TABLE, _NARROWEST_TEXT = 200, 16  # The first holds where no terminal sets the width.
_STYLES: dict[str, dict[str, Any]] = {
    "accepted": {"fg": "green"},
    "rejected": {"fg": "red", "strikethrough": True},
    "corrected": {"fg": "yellow", "bold": True},
    "bonus": {"fg": "cyan"},
}
_BRACKETS = {"rejected": "[-{}-]", "corrected": "{{+{}+}}"}  # These mark the text where there is no colour.


def printable(text: str) -> str:
    return "".join(
        char if char in "\n\t" or not (ord(char) < 32 or 127 <= ord(char) < 160) else repr(char)[1:-1] for char in text
    )


def silence_stdout() -> None:
    """Drop what is still to be printed, so that Python does not fail on it again as it exits."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


_failures: list[OSError] = []


def _echo(text: str) -> None:
    try:
        click.echo(text)
    except OSError as error:
        _failures.append(error)
        silence_stdout()


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Let a command go on to write its files when standard output is closed or full, and fail at its end."""
    _failures.clear()
    yield
    for error in _failures:
        if isinstance(error, BrokenPipeError):
            raise error  # The reader has left, as `| head` does, and click prints nothing for that.
        raise SimlabError(f"Cannot write to standard output: {error.strerror}.")


def say(text: str = "") -> None:
    _echo(printable(text))


def paragraph(text: str, indent: str = "") -> None:
    say(textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=" " * len(indent), break_on_hyphens=False))


def print_notes(notes: list[Note]) -> None:
    if sys.stderr.isatty():
        click.echo(err=True)
    for text in briefly(notes):
        click.echo(f"Note: {printable(text)}", err=True)


def print_json(value: Any) -> None:
    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return [finite(part) for part in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    _echo(json.dumps(finite(value)))


def _width(text: str) -> int:
    """Return the columns that a text takes on a terminal, where a Chinese character takes two."""
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text)


def print_table(rows: Iterable[Mapping[str, Any]], columns: Columns) -> None:
    """Print the rows under their headings. If that is too wide, the widest columns of text are wrapped.

    The column "range" is the speedup's, unless the rows have their own. rich could draw the table too, but loading it
    would add a tenth to a short command's time.
    """

    def cell(value: Any, pattern: str) -> str:
        missing = value is None or (isinstance(value, float) and math.isnan(value))
        return "-" if missing else " ".join(printable(format(value, pattern)).split())

    headings, patterns = zip(*columns.values())
    ranged = ({"range": range_text(row), **row} if "range" in columns else row for row in rows)
    body = [[cell(row.get(key), pattern) for key, pattern in zip(columns, patterns)] for row in ranged]
    depth = max(heading.count("\n") for heading in headings) + 1
    top = list(zip(*(([""] * depth + heading.split("\n"))[-depth:] for heading in headings)))
    widths = [max(map(_width, column)) for column in zip(*top, *body)]
    room = (shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDEST_TABLE) - 2 * (len(widths) - 1)
    texts = [at for at, pattern in enumerate(patterns) if not pattern]
    while texts and sum(widths) > room and widths[widest := max(texts, key=widths.__getitem__)] > _NARROWEST_TEXT:
        widths[widest] -= 1

    def lines(row: Iterable[str]) -> Iterator[str]:
        wrapped = (textwrap.wrap(text, width or 1, break_on_hyphens=False) for text, width in zip(row, widths))
        for parts in itertools.zip_longest(*wrapped, fillvalue=""):
            gaps = (" " * (width - _width(part)) for part, width in zip(parts, widths))
            yield "  ".join(gap + part if right else part + gap for part, gap, right in zip(parts, gaps, patterns))

    rule = ("─" if "utf" in str(sys.stdout.encoding).lower() else "-") * (sum(widths) + 2 * (len(widths) - 1))
    drawn = [*itertools.chain(*map(lines, top)), rule, *itertools.chain(*map(lines, body))]
    _echo("\n".join(line.rstrip() for line in drawn))


def print_facts(facts: Mapping[str, Any]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        say(f"{name:{width}}  {value}")


def print_spans(spans: Iterable[tuple[str, str]]) -> None:
    """Print a request's text in colour, under a key to the colours."""
    colour = sys.stdout.isatty()

    def styled(kind: str, text: str) -> str:
        text = printable(text.replace("\n", "\\n") if kind == "rejected" else text)
        return click.style(text, **_STYLES[kind]) if colour else _BRACKETS.get(kind, "{}").format(text)

    _echo("Key: " + " ".join(styled(kind, kind) for kind in (_STYLES if colour else list(_STYLES)[:3])))
    _echo("".join(styled(*span) for span in spans))


def range_text(row: Mapping[str, Any], name: str = "speedup", pattern: str = ".2f") -> str:
    """Return the ends of a figure's range, or nothing if they are equal as printed."""
    low, high = (row.get(f"{name}_{end}") for end in ("low", "high"))
    ends = ("", "") if low is None or high is None else (format(low, pattern), format(high, pattern))
    return "" if ends[0] == ends[1] or "nan" in ends else " to ".join(ends)


def ranged_text(row: Mapping[str, Any], name: str = "speedup", pattern: str = ".2f", unit: str = "x") -> str:
    """Return a figure, followed by its range if it has one."""
    ends = range_text(row, name, pattern)
    return "-" if math.isnan(row[name]) else f"{row[name]:{pattern}}{unit}" + (f" ({ends})" if ends else "")


def speedup_text(row: Mapping[str, Any], at: str = "") -> str:
    """Return a speedup with its range, and whatever else qualifies it. `at` leads a figure that is no upper bound."""
    ends, figure = range_text(row), f"{row['speedup']:.2f}x"
    is_upper_bound = ends and row["pricing"] == "flat" and row["speedup_high"] <= row["speedup"]
    figure = ("at most " if is_upper_bound else at) + figure
    marks = [": ".join(filter(None, (row["fidelity"] if row["fidelity"] != "exact" else "", ends)))]
    if row["pricing"] == "estimated":
        marks.append("estimated hardware")
    if row.get("role") == "bound":
        marks.append("a bound")
    return figure + (f" ({text})" if (text := "; ".join(filter(None, marks))) else "")
