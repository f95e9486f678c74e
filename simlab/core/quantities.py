"""Parses numbers, units and time stamps as people write them. Every reader goes through here.

A figure such as 1,464 or 1.464 has two readings, and a file does not name its locale. So the figures round it decide
which mark is the decimal one. Where they do not, the figure is refused.

- Thousands may be marked by a comma, a point, a space or an apostrophe, or written as `1.5k`. Decimals may be marked by
  a point or a comma.
- `1.464` and `1,464` can each be read in two ways. Another cell of the column decides, if it shows the decimal mark.
  Failing that, the table's other measures do, or the size of the column's other figures: beside 940, both are 1464.
  With nothing to go by, a point marks decimals, except in a file with semicolons.
- A unit may stand in the heading, in a row under it, or in each cell, as in `1.2 s` beside `800 ms`. A token's time
  with no unit is in milliseconds, or in seconds if every one is below 0.2.
- In a table of runs, an error bar or a remark in brackets is passed over. A range, or a list of repeats, counts as its
  mean if its figures lie within 25% of each other.
"""

import contextlib
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from simlab.core.errors import SimlabError

CLOSE = 1.25  # Figures whose ratio is above this are not repeats of one measurement.

# ---- Units


class Unit(NamedTuple):
    """`kind` is time, token_time, round_time, speed, request_rate, share or ratio.

    `scale` turns a figure into milliseconds, into a count a second, or into a share of 1.
    """

    kind: str
    scale: float
    name: str


_MILLISECONDS = {
    "ns": (1e-6, r"ns|nanos(?:econds?)?"),
    "µs": (1e-3, r"[uµμ]s(?:ecs?)?|micros(?:econds?)?"),
    "ms": (1.0, r"ms(?:ecs?)?|millis(?:econds?)?"),
    "s": (1e3, r"s|secs?|seconds?"),
    "min": (6e4, r"mins?|minutes?"),
}
_TIME = f"(?P<time>{'|'.join(pattern for _, pattern in _MILLISECONDS.values())})"
_PER = r"(?: ?[/\\] ?| per | an? )"
_TOKEN = r"(?:(?:output|generated) )?(?:tok(?:en)?s?|tks?)"
ROUND = r"(?:round|step|draft|forward|pass|cycle|iter(?:ation)?|verify)s?"
# The first pattern that a text holds gives its unit. Most commands read no unit, so none is compiled beforehand.
_UNITS = [
    (rf"(?<![^\W\d])(?:{pattern})(?!\w)", kind)
    for pattern, kind in [
        (rf"{_TIME}{_PER}(?:{_TOKEN}|t)", "token_time"),
        (r"(?P<time>ms) tok(?:en)?(?! ?/| per\b| s\b)", "token_time"),
        (rf"(?:(?:per|time)\b ?|/ ?){_TOKEN}(?: time| latency)? {_TIME}", "token_time"),
        (r"token (?:time |latency )?(?P<time>ms)", "token_time"),
        (rf"{_TIME}{_PER}{ROUND}", "round_time"),
        (rf"{ROUND}(?<!draft)(?<!verify) (?:time |latency )?{_TIME}", "round_time"),
        (rf"(?P<kilo>k ?)?(?:(?:tok(?:en)?s?|tks?)(?:{_PER}| )|t{_PER}){_TIME}", "speed"),
        (r"tps|toks?ps", "speed"),
        (rf"req(?:uest)?s?(?:{_PER}| ){_TIME}", "request_rate"),
        (r"[qr]ps", "request_rate"),
        (r"per (?P<time>second)", "speed"),
        (_TIME, "time"),
        (r"%|pct|per ?cent(?:age)?", "share"),
        (r"[x×]", "ratio"),
    ]
]
_NAMES = {"token_time": "{} a token", "round_time": "{} a round", "speed": "tokens/{}", "request_rate": "requests/{}"}


@functools.lru_cache(4096)
def find_unit(text: str) -> tuple[Unit, int, int] | None:
    """Return the unit that a text in lower case names, with its start and its end there."""
    for pattern, kind in _UNITS:
        if not (match := re.search(pattern, text)):
            continue
        if kind in ("share", "ratio"):
            return Unit(kind, *((0.01, "%") if kind == "share" else (1, "x"))), *match.span()
        time = match.groupdict().get("time") or "s"
        name, ms = next((name, ms) for name, (ms, words) in _MILLISECONDS.items() if re.fullmatch(words, time))
        kilo = 1000 if match.groupdict().get("kilo") else 1
        scale = kilo * 1000 / ms if kind in ("speed", "request_rate") else ms
        return Unit(kind, scale, "k" * (kilo > 1) + _NAMES.get(kind, "{}").format(name)), *match.span()
    return None


# ---- Numbers

_SPACES = r"[\s'’_]"
DIGITS = rf"(?:\d{{1,3}}(?:{_SPACES}\d{{3}})+(?!\d)|\d+|(?=[.,]\d))(?:[.,]\d+)*(?:[eE][-+]?\d+)?"
_FIGURE = re.compile(rf"\+?({DIGITS})(?:( ?[kK]|M)(?![^\W\d]))?")
_WITH_POINT = re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d+)?(?:[eE][-+]?\d+)?")
_PLAIN = re.compile(r"(?![1-9]\d{0,2}\.\d{3}$)\d+(?:\.\d+)?")  # Most figures are so, and need no closer look.
_SWAPPED = str.maketrans(".,", ",.")
_NEAR = 10  # A reading fits its column if it lies within this factor of the column's unambiguous figures.


class Figure(NamedTuple):
    """A number as it was written, with its unit and whatever follows that."""

    text: str
    readings: dict[str, float]  # Each decimal mark that the number can have gives its value.
    unit: Unit | None = None
    rest: str = ""

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.readings.values())) > 1

    def value(self, mark: str | None, name: str, where: str) -> float:
        """Return the number, without its unit. `mark` is the decimal mark, where that is known."""
        if self.is_ambiguous and not mark:
            what = "comma" if "," in self.text else "point"
            raise SimlabError(
                f"{where}: {name} is '{self.text}', where the {what} could mark decimals or thousands. Write it as "
                f"{max(self.readings.values()):.0f}, or with one more decimal."
            )
        value = self.readings.get(mark or ".", max(self.readings.values()))
        return value if value > 1e-100 else 0.0  # This keeps the ratio of any two figures finite.


def read_figure(text: str, most: float = 1e18) -> Figure | None:
    """Return the number, from 0 up to `most`, with which a text begins. Return None if it begins with none."""
    if not (match := _FIGURE.match(text := unicodedata.normalize("NFKC", text[:200]).strip())):
        return None
    digits, factor = re.sub(_SPACES, "", match[1]), {"k": 1e3, "m": 1e6}.get((match[2] or "").strip().lower(), 1)
    forms = {".": digits, ",": digits.translate(_SWAPPED)}
    readings = {mark: float(f.replace(",", "")) * factor for mark, f in forms.items() if _WITH_POINT.fullmatch(f)}
    if not readings or max(readings.values()) >= most:
        return None
    rest = text[match.end() :].strip().lower()
    if rest and (found := find_unit(rest)) and not found[1]:
        return Figure(match[0], readings, found[0], rest[found[2] :].strip())
    return Figure(match[0], readings, None, rest)


def read_duration(text: str) -> Figure | None:
    """Return the seconds of a text that is all a stopwatch's reading, such as 0:25, 1:02.5 or 1:02:03."""
    if not (match := re.fullmatch(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]\d(?:[.,]\d{1,9})?)", text.strip())):
        return None
    seconds = 3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3].replace(",", "."))
    return Figure(match[0], dict.fromkeys(".,", seconds), Unit("time", 1000, "s"))


def shown_mark(figures: Iterable[Figure]) -> str | None:
    """Return the decimal mark, if these figures show exactly one."""
    marks = {mark for figure in figures if len(figure.readings) == 1 for mark in figure.readings}
    return marks.pop() if len(marks) == 1 else None


def decimal_mark(figures: Sequence[Figure], elsewhere: str | None = None, usual_point: bool = True) -> str | None:
    """Return the decimal mark of one column, or None if it is not known.

    A mark that the column shows decides. Otherwise the mark that is shown `elsewhere` in the table counts, and so does
    a reading that is the only one near the column's other figures. Failing those, a point marks decimals if that is
    `usual`, which it is not in a file with semicolons.
    """
    unclear = [figure for figure in figures if figure.is_ambiguous]
    if (shown := shown_mark(figures)) or not unclear:
        return shown

    def size(figure: Figure, mark: str) -> float:
        return figure.value(mark, "", "") * (figure.unit.scale if figure.unit else 1)

    sizes = [value for figure in figures if not figure.is_ambiguous and (value := size(figure, "."))]
    low, high = min(sizes, default=math.inf) / _NEAR, max(sizes, default=0) * _NEAR
    near = [mark for mark in ".," if any(low <= size(figure, mark) <= high for figure in unclear)]
    marks = {elsewhere, near[0] if len(near) == 1 else None} - {None}
    if not marks and usual_point and all("." in figure.text for figure in unclear):
        return "."
    return marks.pop() if len(marks) == 1 else None


def whole_figure(value: Any, name: str, where: str, most: float = 1e18) -> Figure:
    """Return the number, with any unit, that is all of a value. Refuse any other value."""
    if type(value) in (int, float) and 0 <= value < most:
        return Figure(str(value), {".": float(value), ",": float(value)})
    if type(value) is str and _PLAIN.fullmatch(value) and (plain := float(value)) < most:
        return Figure(value, dict.fromkeys("." if "." in value else ".,", plain))
    figure = read_figure(str(value), most) if len(str(value)) <= 200 else None
    if figure is None or figure.rest not in ("", "."):
        raise not_a_number(value, name, where)
    return figure


def not_a_number(value: Any, name: str, where: str) -> SimlabError:
    return SimlabError(f"{where}: {name} must be a number, 0 or more, but is {value!r:.40}.")


def unambiguous(value: float) -> str:
    """Write a number so that it has one reading, whatever the figures round it."""
    text = repr(value).removesuffix(".0")
    return f"{text}0" if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text) else text


# ---- Time stamps

_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)? ?(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?"
_STAMP = re.compile(rf"(?:(\w{{1,9}}[-/. ]+\w{{1,9}}[-/., ]+\d{{1,4}})[t, ]+)?{_CLOCK}")
_DAY_FORMS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
_SHORT_DAY_FORMS = ("%d %m %y", "%m %d %y", "%d %b %y")
_EPOCH_S = (1e9, 4.2e9)  # These are the years 2001 to 2100, in seconds since 1970.
_SERIAL_DAYS = (36_526, 73_051)  # These are the years 2000 to 2100, as a spreadsheet counts days.
_DAY_S = 86_400


def is_stamp(value: Any) -> bool:
    """Return whether a value is a date with its time of day, or a time of day alone."""
    return isinstance(value, datetime) or (isinstance(value, str) and bool(_STAMP.fullmatch(value.strip().lower())))


def _day_and_seconds(value: Any, where: str) -> tuple[str, float]:
    if not (match := _STAMP.fullmatch(str(value).strip().lower()[:200])) or int(match[2]) > 24 or int(match[3]) > 59:
        raise SimlabError(f"{where}: {value!r:.40} is not a date and a time, such as 2026-05-01 12:00:00.25.")
    day, hours, minutes, seconds, half, sign, zone_hours, zone_minutes = match.groups("")
    hour = int(hours) % 12 + 12 * (half == "pm") if half else int(hours)
    zone = timedelta(hours=int(zone_hours or 0), minutes=int(zone_minutes or 0)) * (-1 if sign == "-" else 1)
    return day, 3600 * hour + 60 * int(minutes) + float(seconds.replace(",", ".") or 0) - zone.total_seconds()


def stamp_seconds(stamps: Sequence[tuple[str, Any]]) -> list[float]:
    """Return each stamp, which comes with its place, in seconds from the first one's midnight."""
    parsed = [_day_and_seconds(value, where) for where, value in stamps]
    days, (where, first) = dict.fromkeys(day for day, _ in parsed), stamps[0]
    if list(days) == [""]:
        if max(seconds for _, seconds in parsed) - min(seconds for _, seconds in parsed) > _DAY_S / 2:
            raise SimlabError(f"{where}: these times may pass midnight, and have no date. Give each its date.")
        return [seconds for _, seconds in parsed]
    readings = set()  # Two orders of day and month may give the same gaps, and then either will do.
    for form in _DAY_FORMS + _SHORT_DAY_FORMS:
        with contextlib.suppress(ValueError):
            dates = [datetime.strptime(re.sub(r"[-/., ]+", " ", day), form).replace(tzinfo=UTC) for day in days]
            readings.add(tuple((date - dates[0]).total_seconds() for date in dates))
    if len(readings) != 1:
        cause = "could have the day or the month first" if readings else "are not all in one known form"
        raise SimlabError(f"{where}: the dates from {first!r:.40} on {cause}. Write 2026-05-01, the year first.")
    starts = dict(zip(days, readings.pop()))
    return [starts[day] + seconds for day, seconds in parsed]


def clock_unit(values: Sequence[float], where: str) -> tuple[float, str] | None:
    """Return the seconds in one unit of a clock, and the unit's name, where the size of its readings shows them."""
    low, high = min(values), max(values)
    for power, name in enumerate(("seconds", "milliseconds", "microseconds", "nanoseconds")):
        if _EPOCH_S[0] <= low / 1000**power and high / 1000**power <= _EPOCH_S[1]:
            return 1 / 1000**power, f"{name} since 1970"
    gap = (high - low) / max(len(values) - 1, 1)
    # As days, a mean gap of 0.05 is over an hour. As seconds, one of 0.001 is a thousand events a second.
    if _SERIAL_DAYS[0] <= low and high <= _SERIAL_DAYS[1] and 0 < gap < 0.05:
        if gap > 0.001:
            raise SimlabError(
                f"{where}: {low:g} could be seconds or a spreadsheet's date. Put the unit in the heading, as in "
                "arrival_s, or format the cells as dates."
            )
        return _DAY_S, "a spreadsheet's dates"
    return None
