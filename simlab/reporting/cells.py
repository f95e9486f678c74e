"""A table as cells, which the page sets as HTML, and the same table as LaTeX with its caveats beneath it."""

import re
import textwrap
import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from simlab.core.notes import Note

CODE = re.compile(r"`([^`]+)`")  # A note marks a command or a key in this way.


class Cell(NamedTuple):
    text: str
    value: float | None = None  # A cell that holds a number sorts by this.
    bold: bool = False
    detail: str = ""  # This is set small, after the text.


@dataclass
class Table:
    name: str
    caption: str
    head: list[str]
    rows: list[list[Cell]]
    data: pd.DataFrame
    text_columns: int = 1
    rules: tuple[int, ...] = ()  # These rows begin a new part.
    has_parts: bool = False  # Whether the first column only names each row's part.
    key: str = ""  # This explains the table's marks.
    notes: list[Note] = field(default_factory=list)  # The caveats that void its figures come first.
    help: dict[str, str] = field(default_factory=dict)  # This explains each heading.


def number(value: float, pattern: str, mark: str = "") -> Cell:
    """Format a number as a cell. One that rounds to zero has no minus sign."""
    if pd.isna(value):
        return Cell("n/a")
    return Cell(format(value, re.sub(r"(?=\.\d)", "z", pattern)).replace("-", "\N{MINUS SIGN}") + mark, float(value))


def interval(low: float, high: float, pattern: str) -> Cell:
    return Cell("n/a") if pd.isna(low) else Cell(f"{number(low, pattern).text} to {number(high, pattern).text}", low)


def with_interval(cell: Cell, low: float, high: float, pattern: str) -> Cell:
    return (
        cell if pd.isna(low) else cell._replace(detail=f"[{number(low, pattern).text}, {number(high, pattern).text}]")
    )


_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\N{DAGGER}": r"\textsuperscript{\dag}",
    "\N{DOUBLE DAGGER}": r"\textsuperscript{\ddag}",
    "\N{MINUS SIGN}": r"$-$",
    "\N{ALMOST EQUAL TO}": r"$^\approx$",
    "\N{SECTION SIGN}": r"\textsuperscript{\S}",
}
_ACCENTS = set("\u0300\u0301\u0302\u0303\u0308\u030a\u0327")  # LaTeX's default fonts can set these.

_MARKS = "*\N{DAGGER}\N{DOUBLE DAGGER}\N{ALMOST EQUAL TO}\N{SECTION SIGN}"  # These may follow a figure.
_HEAD_CHARACTERS = 9  # A longer heading of figures is set on two lines.

# The notes take the table's width, so it is set in a box first. The group keeps that box and the sizes to itself.
_FRAME = r"""% {caption}
% Needs the booktabs package. With graphicx too, a table that is wider than the line is scaled to fit.
\begingroup\small\setlength{{\tabcolsep}}{{4pt}}%
\sbox2{{%
{tabular}}}%
\ifdefined\resizebox\ifdim\wd2>\linewidth\sbox4{{\resizebox{{\linewidth}}{{!}}{{\usebox2}}}}\sbox2{{\usebox4}}\fi\fi
\noindent\begin{{minipage}}{{\ifdim\wd2<18em 18em\else\wd2\fi}}
\centering\usebox2\par\smallskip
\footnotesize\raggedright
{notes}
\end{{minipage}}%
\endgroup
"""


def latex_text(text: str) -> str:
    """Escape text for LaTeX. A character that the default fonts lack is given by its code point."""

    def one(char: str) -> str:
        base, *accents = list(unicodedata.normalize("NFD", char))
        if char in _LATEX or char.isspace():
            return _LATEX.get(char, " ")
        plain = char.isascii() or char in "ßæÆøØ" or (ord(char) < 256 and base.isascii() and set(accents) <= _ACCENTS)
        return char if plain and char.isprintable() else f"[U+{ord(char):04X}]"

    escaped = re.sub(r"([-',])(?=\1)", r"\1{}", "".join(map(one, text)))  # LaTeX would join a run of these.
    return "{}" + escaped if escaped.lstrip().startswith(("[", "*")) else escaped


def _caveats(notes: list[Note]) -> str:
    """Set the notes' findings in LaTeX's quotes, each sentence once. A paper has no use for the steps to take."""
    sentences = [part for note in notes for part in re.split(r"(?<=\.) (?=[A-Z])", note.finding)]
    once = reversed(dict.fromkeys(reversed(sentences)))  # A sentence that ends several notes follows them all.
    pieces = enumerate(map(latex_text, CODE.split(" ".join(once))))
    return "".join(rf"\texttt{{{text}}}" if at % 2 else re.sub(r"(?<!\S)'(?=\S)", "`", text) for at, text in pieces)


def _marks(cell: Cell) -> str:
    return "" if cell.value is None else cell.text.removeprefix(cell.text.rstrip(_MARKS))


def _cell(cell: Cell, most_marks: int) -> str:
    """Set a cell. A figure's marks get a box of one width throughout their column, so that the digits line up."""
    text = latex_text(cell.text.removesuffix(marks := _marks(cell)))
    text = rf"\textbf{{{text}}}" if cell.bold else text
    if most_marks:
        text += rf"\makebox[{0.6 * most_marks:.1f}em][l]{{{latex_text(marks)}}}"
    return rf"{text}~{{\scriptsize {latex_text(cell.detail)}}}" if cell.detail else text


def _heading(text: str, of_figures: bool) -> str:
    width = max(_HEAD_CHARACTERS, len(text) * 2 // 3)
    lines = textwrap.wrap(text, width, break_long_words=False) if of_figures else []
    if len(lines) < 2:
        return latex_text(text)
    return r"\begin{tabular}[b]{@{}r@{}}" + r"\\".join(map(latex_text, lines)) + r"\end{tabular}"


def to_latex(table: Table) -> str:
    first, count = int(table.has_parts), len(table.head)  # A part's name stands above its rows.
    head = [_heading(text, place >= table.text_columns) for place, text in enumerate(table.head)]
    columns = "l" * (table.text_columns - first) + "r" * (count - table.text_columns)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", " & ".join(head[first:]) + r" \\"]
    most_marks = [max(len(_marks(cell)) for cell in column) for column in zip(*table.rows)]
    for index, row in enumerate(table.rows):
        if index in (0, *table.rules):
            lines.append(r"\midrule")
            if table.has_parts:
                lines.append(rf"\multicolumn{{{count - 1}}}{{l}}{{\emph{{{latex_text(row[0].text)}}}}} \\")
        lines.append(" & ".join(map(_cell, row[first:], most_marks[first:])) + r" \\")
    key = latex_text(table.key)
    for mark in _MARKS:
        key = key.replace(f"{latex_text(mark).removeprefix('{}')} ", f"{latex_text(mark)}~")
    notes = [f"{latex_text(table.caption)} {key}".strip()]
    if table.notes:
        notes.append(r"\emph{Caveats.} " + _caveats(table.notes))
    tabular = "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])
    return _FRAME.format(caption=latex_text(table.caption), tabular=tabular, notes="\\par\\smallskip\n".join(notes))
