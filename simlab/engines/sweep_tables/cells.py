"""Read what a table's cell holds: figures, a setting, or a word on what became of the run."""

import functools
import re
from typing import NamedTuple

from simlab.core.quantities import DIGITS, Figure, read_duration, read_figure
from simlab.core.records import number
from simlab.drafters.methods import find_method, may_skip_steps

_EMPTY = re.compile(r"[-–—−./?]*|n/?a|nan|null|none")
_OFF = re.compile(
    r"\b(?:base(?:line)?|off|none|plain|vanilla|disabled|false|without|w/o|non?|nospec\w*|n/?a|ar|autoregressive"
    r"|target only)\b"
)
_P_MIN = re.compile(r"\bp(?:[-_ ]?min)? ?[=:]? ?([01]?[.,]\d+|[01]\b)")
_WHOLE = r"(\d{1,9})(?:[.,]0+)?(?![.,]?\d|[a-z%])"
_K = re.compile(
    rf"(?<![a-z\d])(?<!top[- ])(?:k|n|γ|gamma|(?:n[- ]?)?max(?:imum)?|depth|steps|tokens) ?[-=:]? ?{_WHOLE}"
)
_BARE_K = re.compile(rf"(?<![\w.,]){_WHOLE}")
# These words say that a run speculated, or which repeat it was, and nothing more.
_FILLER = re.compile(
    r"\b(?:(?:run|rep(?:eat)?|trial) ?#?\d+|spec\w*|sd|draft(?:er|ing|ed)?|decod(?:e|ing)|tokens?|with|w/|on|true|yes"
    r"|enabled|num|best|default)(?!\w)|[^\w.]|(?<!\w)\.|\.(?!\w)"
)
_BETWEEN = re.compile(r"(?:[-–—~/;]|to\b|\.\.|, ) ?(?=[\d.])")
_FRACTION = re.compile(rf"({DIGITS}) ?(?:/|of) ?({DIGITS})(?![\d.,]| ?%)")
_HARMLESS = re.compile(r"(?:(?:tok(?:en)?s?|avg|mean|best|peak|faster|/ ?(?:user|req\w*|gpu))\b|[^\w])*")


def _unbracketed(cell: str) -> str:
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]", " ", cell).strip()


def is_empty(cell: str) -> bool:
    return bool(_EMPTY.fullmatch(_unbracketed(cell).lower())) and not re.search(r"\d", _unbracketed(cell) or cell)


def filled(texts: list[str]) -> list[str]:
    """Return a row or a column with each empty cell filled from the one before, as merged cells are meant."""
    last = ""
    return [last := text or last for text in texts]


def is_off(cell: str) -> bool:
    return bool(_OFF.search(cell.lower().replace("_", " ")))


def is_unfinished(cell: str) -> bool:
    """Return whether a cell has a word, such as 'pending' or 'OOM at 24 GB', where a measurement should be."""
    failed = re.match(r"\W*(?:oom|out of|fail|crash|error|timeout|timed out|#)", cell.lower())
    return not is_empty(cell) and bool(failed or not re.search(r"\d", cell))


@functools.lru_cache(2**15)
def figures(cell: str) -> tuple[Figure, ...]:
    """Return a cell's figure, or those of its range or its repeats. Return none if it holds anything else.

    An error bar, a remark in brackets, and a mark such as ~ or ✓ are passed over.
    """
    text = re.sub(r"^[^\w+−.,<>-]+|(?:±|\+/?-).*", "", _unbracketed(cell[:200]) or cell[:200].strip("()"))
    if duration := read_duration(text):
        return (duration,)
    found: list[Figure] = []
    while figure := read_figure(text):
        found.append(figure)
        if not (between := _BETWEEN.match(figure.rest)):
            return tuple(found) if _HARMLESS.fullmatch(figure.rest) else ()
        text = figure.rest[between.end() :]
    return ()


def fraction(cell: str) -> tuple[str, str] | None:
    """Return the two counts of a cell such as '640/766'."""
    match = _FRACTION.match(cell[:200])
    is_whole = match and not re.search(r"[.,](?!\d{3}(?!\d))|^0[.,]", f"{match[1]} {match[2]}")
    return (re.sub(r"\D", "", match[1]), re.sub(r"\D", "", match[2])) if match and is_whole else None


def position_rates(cell: str, where: str) -> tuple[float, ...]:
    has_commas = "." not in cell and re.search(r"(?<!\d)0,\d|\d,\d+ ?[%; ]", cell)
    texts = re.findall(r"\d+,\d+|\d+" if has_commas else r"\d*\.\d+|\d+", cell)
    rates = [number(text.replace(",", "."), "a per-position rate", where) for text in texts]
    return tuple(rate / 100 if "%" in cell or max(rates) > 1 else rate for rate in rates)


class CellSetting(NamedTuple):
    """What a cell or a heading says of a run. `k` is 0 for plain decoding, and None where no length is given."""

    k: int | None = None
    p_min: float | None = None
    method: str | None = None
    stacked: str | None = None  # This is a second drafter's method, as in 'MTP + ngram-mod'.
    rest: str = ""  # These are the other words, such as the name of a workload.
    is_bare: bool = False  # `k` was a figure alone, with nothing to say that it is a length.

    def over(self, other: "CellSetting") -> "CellSetting":
        """Return this setting, with the other's parts where it gives none."""
        k, p_min = other.k if self.k is None else self.k, other.p_min if self.p_min is None else self.p_min
        return CellSetting(k, p_min, self.method or other.method, self.stacked or other.stacked)


@functools.lru_cache(2**13)
def setting(cell: str) -> CellSetting:
    """Parse a text such as '3', 'baseline' or 'MTP n-max 4, p-min 0.75'."""
    cell = cell[:200].lower()
    if re.fullmatch(r"\d(?:\.\d+)?e[-+]?\d\d?", cell):  # numpy saves every figure in this form.
        cell = f"{float(cell):f}"
    method, text = find_method(cell.replace("_", " "))
    stacked = None
    if re.search("[+,&]", text) and not is_off(text):
        other, rest = find_method(text)
        if method and other and may_skip_steps(method) != may_skip_steps(other):
            (method, stacked), text = sorted((method, other), key=may_skip_steps), rest
    p_min = float(match[1].replace(",", ".")) if (match := _P_MIN.search(text)) else None
    text = _P_MIN.sub(" ", text)

    def words(text: str) -> str:
        return " ".join(_FILLER.sub(" ", text).split())

    if named := _K.search(text):
        k, rest = int(named[1]), words(_K.sub(" ", text, 1))
        return CellSetting(k, p_min, method, stacked, rest) if k else CellSetting(0, rest=words(_OFF.sub(" ", rest)))
    remarkless = _unbracketed(text) if re.search(r"\d", _unbracketed(text)) else text
    # In '2 (no cache)' and 'MTP (no cache)', the remark does not turn speculation off.
    if is_off(_unbracketed(cell) or cell if method else remarkless) and not re.match(r"\W*[1-9]\d*\b(?!\.)", text):
        return CellSetting(0, rest=words(_OFF.sub(" ", text)))
    # A figure among other words is part of a name, as in 'Llama 3 draft'.
    outside = words(_OFF.sub(" ", remarkless).replace(",0", ".0"))
    if (bare := _BARE_K.fullmatch(outside)) and not re.match(r"-\d", cell):
        return CellSetting(int(bare[1]), p_min, method, stacked, is_bare=not re.search("[a-z]", _unbracketed(cell)))
    return CellSetting(None, p_min, method, stacked, words(text))
