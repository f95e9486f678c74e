"""The requests that are sent to the server, their times of arrival, and how many the server takes at once."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, guarded, head
from simlab.core.limits import MAX_BATCH_SIZE, MAX_LOAD_REQUESTS, MAX_LOAD_SEEDS, MAX_PROMPT_TOKENS, check_range
from simlab.core.notes import notify
from simlab.core.quantities import clock_unit, decimal_mark, find_unit, is_stamp, stamp_seconds, whole_figure
from simlab.core.records import (
    any_records,
    begins_as_json,
    field_name,
    find_header,
    is_filler,
    is_parquet,
    table_lines,
)
from simlab.engines.observed import RequestLengths

# These name the column of times, in order of preference. A unit may follow the name.
_NAMES = ("arrival", "arrival time", "arrived at", "timestamp", "time stamp", "datetime", "date time", "time", "date")
_SEVERAL = re.compile(r"[;|\t]|\d +(?!\d{3}\b)\d|\.\d\d?,|^0\..*,")  # This marks a line with several figures.
_LARGEST_STAMP = 1e19  # A clock may count nanoseconds since 1970.


def _name_and_unit(heading: str) -> tuple[str, float | None]:
    """Return a heading without its unit of time, and the seconds in that unit."""
    words = " ".join(re.findall(r"[^\W_]+", heading))
    found = find_unit(words)
    if found is None or found[0].kind != "time":
        return words, 1.0 if words == "arrived at" else None
    return words[: found[1]].removesuffix("in ").strip(), found[0].scale / 1000


def _time_column(headings: list[str]) -> str | None:
    parsed = {heading: _name_and_unit(heading) for heading in headings}
    ranks = {heading: (_NAMES.index(name), not unit) for heading, (name, unit) in parsed.items() if name in _NAMES}
    return min(ranks, key=ranks.__getitem__, default=None)


def _cells(path: PathLike) -> Iterator[tuple[str, str, Any]]:
    """Yield the location, the column's name and the value of each time in the file."""

    def is_header(headings: list[str]) -> bool:
        return _time_column(headings) is not None

    def is_title(line: tuple[int, str]) -> bool:
        return line[0] <= 3 and line[1][:1].isalpha() and not is_stamp(line[1])

    if is_parquet(path) or begins_as_json(head(path, 4096)) or find_header(path, is_header):
        name = None
        for where, record in any_records(path, is_header):
            fields = {field_name(key): value for key, value in record.items()}
            name = name or _time_column(list(fields))
            if name is None or name not in fields:
                raise SimlabError(f"{where} has no time of arrival. Give it one named {name or 'arrival_s'}.")
            if field_name(str(next(iter(record.values())))) in ("total", "sum"):
                raise SimlabError(f"{where} is a row of totals, and no request. Take it out.")
            is_split = name == "time" and "date" in fields and is_stamp(fields[name])
            yield where, name, f"{fields['date']} {fields[name]}" if is_split else fields[name]
        return
    texts = ((at, text.strip().strip('"')) for at, text in table_lines(path) if not is_filler(text) and text[0] != "#")
    for at, text in itertools.dropwhile(is_title, texts):
        if not is_stamp(text) and _SEVERAL.search(text[:200]):
            raise SimlabError(
                f"{path}, line {at}: '{text:.40}' is not one time. Give one a line, or a table with a column arrival_s."
            )
        yield f"{path}, line {at}", "time", text


def _seconds(path: PathLike, name: str, cells: list[tuple[str, Any]]) -> list[float]:
    """Return a column of numbers in seconds. Its unit is in its cells or its heading, or shows in the numbers' size."""
    figures = [whole_figure(value, name, where, _LARGEST_STAMP) for where, value in cells]
    header = None if is_parquet(path) else find_header(path, lambda headings: name in headings)
    mark = decimal_mark(figures, usual_point=not header or header[1] != ";")
    values = [figure.value(mark, name, where) for figure, (where, _) in zip(figures, cells)]
    unit, units = _name_and_unit(name)[1], {figure.unit for figure in figures}
    if units != {None}:
        for figure, (where, value) in zip(figures, cells):
            if figure.unit.kind != "time" if figure.unit else not unit:
                raise SimlabError(f"{where}: {value!r:.40} has no unit of time, though other times have one.")
        return [value * (one.unit.scale / 1000 if one.unit else unit or 1) for one, value in zip(figures, values)]
    clock = clock_unit(values, cells[0][0]) if not unit or min(values) * unit > _LONGEST_S * 100 else None
    if unit and clock:
        raise SimlabError(
            f"{cells[0][0]}: {cells[0][1]} looks like {clock[1]}, which '{name}' does not say. Rename it."
        )
    if not unit and not clock and min(values) > _LONGEST_S:
        raise SimlabError(f"{cells[0][0]}: {cells[0][1]} has no unit. Head the times arrival_s, _ms, _us or _ns.")
    scale, unit_name = (unit, "") if unit else clock or (1, "seconds")
    if unit_name:
        notify(
            "unit-assumed",
            f"{path} names no unit, so it is read as {unit_name}: {len(values):,} requests in "
            f"{(max(values) - min(values)) * scale:,.6g} s. Head the times arrival_s or arrival_ms to say which "
            "they are.",
            path,
            "info" if clock else "caveat",
        )
    first = min(values)
    return [(value - first) * scale for value in values]


@public
@guarded()
def read_arrivals(path: PathLike) -> np.ndarray:
    """Return the times in a file, in order, as seconds since the first. docs/hardware.md describes the file."""
    found = list(itertools.islice(_cells(path), MAX_LOAD_REQUESTS + 1))
    if len(found) > MAX_LOAD_REQUESTS:
        raise SimlabError(f"{path} holds more than {MAX_LOAD_REQUESTS:,} arrivals, the limit. Give a part of it.")
    if not found:
        raise SimlabError(f"{path} holds no times of arrival. Give one a line, in seconds.")
    cells = [(where, value) for where, _, value in found]
    seconds = stamp_seconds(cells) if is_stamp(cells[0][1]) else _seconds(path, found[0][1], cells)
    return np.sort(seconds) - min(seconds)


Arrivals = PathLike | Sequence[float] | np.ndarray

_SEEDS, _LONG_RUN_SEEDS, _LONG_RUN_REQUESTS = 5, 3, 50_000
USUAL_MAX_BATCH = 256  # This applies where requests arrive whether or not the server keeps up.
LOWEST_RATE, _HIGHEST_RATE, _LONGEST_S = 1e-4, 1e6, 1e9
_FEWEST_REQUESTS, _TURNS = 1000, 20  # By default a run has at least so many requests in all, and for each slot.


@dataclass(frozen=True)
class Traffic:
    """A load, given by one of `concurrency`, `rate` and `arrivals_s`. The other fields are as in `simlab.load`."""

    concurrency: int | None = None
    rate: float | None = None
    arrivals_s: np.ndarray | None = field(default=None, compare=False)
    max_batch: int | None = None
    prefill_chunk: int | None = None
    requests: int | None = None
    seeds: int | None = None
    resamples: bool = False  # If true, each run has a bootstrap sample of the requests, so runs differ as traces do.
    cache_tokens: int | None = None
    cache_is_shared: bool = False  # If true, `cache_tokens` is what a drafter has left.
    lengths: RequestLengths | None = None  # These take the place of the trace's.

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.concurrency, self.rate, self.arrivals_s)) != 1:
            raise SimlabError("Give one of --concurrency, --rate and --arrivals.")
        most = {"concurrency": MAX_LOAD_REQUESTS if self.max_batch else MAX_BATCH_SIZE, "max_batch": MAX_BATCH_SIZE}
        most |= {"prefill_chunk": MAX_PROMPT_TOKENS, "requests": MAX_LOAD_REQUESTS, "seeds": MAX_LOAD_SEEDS}
        most["cache_tokens"] = 2**40
        for name, high in most.items():
            if (value := getattr(self, name)) is not None:
                flag = "--" + name.replace("_", "-")
                if not isinstance(value, Integral):
                    raise SimlabError(f"{flag} must be one whole number, but is {value!r:.40}.")
                check_range(flag, int(value), 1, high)
        if self.rate is not None:
            check_range("--rate", self.rate, LOWEST_RATE, int(_HIGHEST_RATE))
        if self.requests and self.requests < (self.concurrency or 0):
            raise SimlabError(f"{self.requests} requests cannot keep {self.concurrency} in flight. Raise --requests.")
        if self.requests and self.arrivals_s is not None and self.requests > len(self.arrivals_s):
            raise SimlabError(
                f"There are {len(self.arrivals_s):,} arrivals, so --requests cannot be {self.requests:,}."
            )

    @property
    def slots(self) -> int:
        """The most requests that run at once."""
        return min(self.max_batch or self.concurrency or USUAL_MAX_BATCH, self.concurrency or MAX_BATCH_SIZE)

    @property
    def runs(self) -> int:
        """The number of runs, one for each seed. Long runs vary little, so by default there are fewer of them."""
        known = self.requests or (0 if self.arrivals_s is None else len(self.arrivals_s))
        return self.seeds or (_LONG_RUN_SEEDS if known > _LONG_RUN_REQUESTS else _SEEDS)

    @property
    def offered_req_s(self) -> float | None:
        """The mean rate of arrival, where that does not depend on the server and the arrivals are not all at once."""
        if self.arrivals_s is None:
            return self.rate
        times = self.arrivals_s[: self.requests]
        return float((len(times) - 1) / times[-1]) if times[-1] else None

    def count(self, sample_size: int) -> int:
        """Return the number of requests in one run. By default each request of the sample is sent equally often."""
        if self.requests or self.arrivals_s is not None:
            return self.requests or len(self.arrivals_s)  # type: ignore[arg-type]
        wanted = max(_FEWEST_REQUESTS, _TURNS * (self.concurrency or self.slots))
        return min(-(-wanted // sample_size) * sample_size, MAX_LOAD_REQUESTS)

    def saturated(self, slots: int, **fields: Any) -> "Traffic":
        """Return the same requests on the same server, with this many always in flight."""
        unset: dict[str, Any] = dict.fromkeys(("rate", "arrivals_s", "max_batch", "requests", "seeds"))
        load: dict[str, Any] = {"concurrency": slots, "resamples": False}
        return replace(self, **unset | load | fields)

    def sizes(
        self, sample: tuple[np.ndarray, np.ndarray], picks: np.ndarray, seed: int, run: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lengths of one run's prompts and outputs: those of the picked requests, or else the traffic's."""
        if self.lengths is None:
            return sample[0][picks], sample[1][picks]
        random, turns = np.random.default_rng([seed, run, 1]), -(-len(picks) // len(self.lengths.prompts))
        prompts, outputs = (random.permuted(np.tile(one, (turns, 1)), axis=1).ravel() for one in self.lengths)
        return prompts[: len(picks)], outputs[: len(picks)]

    def draw(self, rows: np.ndarray, seed: int, run: int) -> tuple[np.ndarray, np.ndarray]:
        """Return one run's requests, as shuffles of `rows` end to end, and the known times of arrival in ms."""
        count, (picking, timing) = self.count(len(rows)), np.random.default_rng([seed, run]).spawn(2)
        rows = picking.choice(rows, len(rows)) if self.resamples else rows
        picks = picking.permuted(np.tile(rows, (-(-count // len(rows)), 1)), axis=1).ravel()[:count]
        if self.concurrency:
            return picks, np.zeros(self.concurrency)
        if self.arrivals_s is not None:
            return picks, 1000 * self.arrivals_s[:count]
        gaps = timing.exponential(size=count)  # Every rate has the same gaps, which makes a sweep's curves smooth.
        return picks, (gaps.cumsum() - gaps[0]) * (1000 / (self.rate or 1))


def arrival_times(arrivals: Arrivals | None) -> np.ndarray | None:
    """Return the seconds since the first arrival, in order, from a file or from numbers."""
    if arrivals is None:
        return None
    try:
        if isinstance(arrivals, str | os.PathLike):
            times = read_arrivals(arrivals)
        else:
            times = np.sort(np.array(arrivals, float))
    except SimlabError:
        raise
    except (TypeError, ValueError):
        times = np.zeros(0)
    if times.ndim != 1 or not len(times) or not np.isfinite(times).all():
        raise SimlabError("arrivals must be a file, or a list of finite numbers of seconds.")
    check_range("The number of arrivals", len(times), 1, MAX_LOAD_REQUESTS)
    if times[-1] - times[0] > _LONGEST_S:
        raise SimlabError(f"The arrivals span {times[-1] - times[0]:.3g} s, over 30 years. Are they in another unit?")
    return times - times[0]
