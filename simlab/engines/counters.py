"""Read Prometheus /metrics pages, and the speculation counters that vLLM and llama.cpp name alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.core.records import number
from simlab.engines.run import Run
from simlab.engines.text import Line, lines_in, log_lines

_SPEC = "spec_decode_num_"
_PROCESS = re.compile(r"(python_gc_objects_collected_total\{generation=\"0\"\}|process_start_time_seconds) (\d\S*)$")
_FIGURE = re.compile(r"\d+\.?\d*(e[-+]?0?\d|e\+0?1[0-7])?")  # vLLM writes ten billion as 1.0e+010.
_MOST_SERVERS = 8  # A page is compared with those of this many servers before it.

Series = tuple[str, str]  # This is a name, without its family's prefix and without `_total`, and its labels.


@dataclass
class Scrape:
    """One saved page's samples of one family."""

    path: PathLike
    source: str
    samples: dict[Series, float] = field(default_factory=dict)
    counters: set[Series] = field(default_factory=set)  # These series only rise while the server runs.
    started: dict[Series, str] = field(default_factory=dict)  # These give the time at which the server started.

    def has(self, name: str) -> bool:
        return any(one == name for one, _ in self.samples)

    @property
    def models(self) -> list[str]:
        return sorted({name for _, labels in self.samples for name in re.findall(r'model_name="([^"]*)"', labels)})

    def total(self, *names: str) -> float:
        return sum(value for (name, _), value in self.samples.items() if name in names)

    @property
    def tokens(self) -> float:
        return self.total("generation_tokens", "tokens_predicted") or self.total(f"{_SPEC}draft_tokens")

    @property
    def _length(self) -> int:
        """The draft length, as nearly as the counters show it. It is 0 for a server that has drafted nothing."""
        positions = {labels for name, labels in self.samples if name == f"{_SPEC}accepted_tokens_per_pos"}
        drafted, drafts = self.total(f"{_SPEC}draft_tokens"), self.total(f"{_SPEC}drafts")
        return len(positions) or round(drafted / drafts) if drafts else int(drafted > 0)

    def precedes(self, later: "Scrape", *, in_order: bool) -> bool:
        """Return whether both are of one start of a server, and this one came first.

        Pages that do not date the start can only be judged by their counts, and by whether they were given `in_order`.
        """
        if any(later.samples.get(series, -1) < self.samples[series] for series in self.counters):
            return False
        if shared := self.started.keys() & later.started.keys():
            return all(self.started[series] == later.started[series] for series in shared)
        return not self.tokens or (in_order and self._length == later._length)


def _sample(family: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w(]){family}[:_](\w+?)(_total)?(\{{[^{{}}]*\}})? (-?\d\S*)(?: \d+)?$")


def scrapes(path: PathLike, family: str) -> list[Scrape]:
    """Return the pages in a file."""
    pattern, marks = _sample(family), (f"{family}:", f"{family}_", "python_gc_", "process_start_")
    found = log_lines(path, *marks, fits=lambda text: pattern.search(text) or _PROCESS.search(text[-200:]))
    return _pages(found, path, family)


def scrapes_in(text: str, url: str, family: str) -> list[Scrape]:
    """Return the pages in a server's reply."""
    return _pages(lines_in(text), url, family)


def _pages(lines: Iterable[Line], path: PathLike, family: str) -> list[Scrape]:
    """Return the pages that these lines hold. A new one begins where a series comes again."""
    pattern, pages, seen = _sample(family), [Scrape(path, f"{path}, line 1")], set[Series]()
    for line in lines:
        if match := pattern.search(line.text):
            name, suffix, labels, value = match.groups("")
        elif match := _PROCESS.search(line.text[-200:]):
            name, suffix, labels, value = match[1], "", "", match[2]
        if not match or "# help" in line.text:
            continue
        if (series := (name, labels)) in seen:
            pages.append(Scrape(path, f"{path}, line {line.at}"))
            seen.clear()
        seen.add(series)
        if name.endswith(("_created", "start_time_seconds")):
            pages[-1].started[series] = value
        elif match.re is pattern and ("spec_" in name or (_FIGURE.fullmatch(value) and len(value) < 30)):
            pages[-1].samples[series] = number(value, name, f"{path}, line {line.at}")
            if suffix or name.startswith(_SPEC) or name.endswith(("_sum", "_count", "_bucket")):
                pages[-1].counters.add(series)
    pages = [page for page in pages if page.samples]
    if len(pages) == 1:
        pages[0].source = str(path)
    return pages


def metric_samples(path: PathLike, family: str) -> list[tuple[str, str, float]]:
    """Return the name, labels and latest value of each series of one family."""
    latest = {series: value for page in scrapes(path, family) for series, value in page.samples.items()}
    return [(*series, value) for series, value in latest.items()]


def by_start(pages: list[Scrape]) -> list[list[Scrape]]:
    """Group the pages by the start of a server that they are of. Each group is in order of time."""
    starts: list[list[Scrape]] = []
    for page in pages:
        for start in starts[: -_MOST_SERVERS - 1 : -1]:
            if start[-1].precedes(page, in_order=True):
                start.append(page)
            elif page.precedes(start[0], in_order=False):
                start.insert(0, page)
            elif start[0].precedes(page, in_order=False) and page.precedes(start[-1], in_order=False):
                start.insert(1, page)
            else:
                continue
            break
        else:
            starts.append([page])
    return starts


class Page:
    """What one server counted between the first and the last of its pages, or else since its start.

    `totals` has each sample summed over its labels, and lacks the per-position series.
    """

    def __init__(self, pages: list[Scrape], engine: str) -> None:
        first, last = pages[0], pages[-1]
        self.is_window = first.tokens < last.tokens
        self._before, self._after = first if self.is_window else Scrape("", ""), last
        self.source, self.engine = last.source, engine
        if self.is_window:
            self.source += f" since {first.source.removeprefix(f'{last.path}, ')}"
        if len(last.models) > 1:
            names = ", ".join(last.models)
            raise SimlabError(f"{self.source} holds the counters of several models ({names}). Keep one's.")
        self.totals: dict[str, float] = {}
        self._positions: dict[int, float] = defaultdict(float)
        for (name, labels), value in last.samples.items():
            value -= self._before.samples[name, labels] if (name, labels) in self._before.counters else 0
            if position := re.search(r'position="(\d{1,9})"', labels):
                if name == f"{_SPEC}accepted_tokens_per_pos":
                    self._positions[int(position[1])] += value
            else:
                self.totals[name] = self.totals.get(name, 0) + value
        counters = ("drafts", "draft_tokens", "accepted_tokens")
        self.has_drafts = bool(self._positions) or any(_SPEC + name in self.totals for name in counters)

    def mean(self, gauge: str, counter: str) -> float:
        """Return this span's value of a gauge that is a mean, since the start, over what `counter` counts."""
        before, after = (page.total(gauge) * page.total(counter) for page in (self._before, self._after))
        return (after - before) / count if (count := self.totals.get(counter)) else self._after.total(gauge)

    def _counter(self, name: str, fix: str = "") -> float:
        if _SPEC + name not in self.totals:
            raise SimlabError(f"{self.source} lacks the counter {self.engine}:{_SPEC}{name}_total.{fix}")
        return self.totals[_SPEC + name]

    def run(self, k: int | None) -> Run:
        """Return a run with counts and no time. Older pages do not count the drafts, so there `k` must be given."""
        drafted, accepted = self._counter("draft_tokens"), self._counter("accepted_tokens")
        if k and f"{_SPEC}drafts" not in self.totals:
            rounds = drafted / k
        else:
            rounds = self._counter("drafts", " If this version has none, give --k.")
        if f"{_SPEC}emitted_tokens" in self.totals:  # vLLM's old engine counts matches after a rejection as accepted.
            accepted = self._counter("emitted_tokens") - rounds
        rates = tuple(value / rounds for _, value in sorted(self._positions.items())) if rounds else ()
        verified = self.totals.get(f"{_SPEC}verified_tokens")
        return Run(self.engine, self.source, rounds, drafted, accepted, rates, verified=verified)


PageReader = Callable[[Page, int | None], Run | None]


def page_runs(path: PathLike, engine: str, run_of: PageReader, k: int | None) -> list[Run]:
    """Return a run for each start of a server whose pages are in this file."""
    return [run for pages in by_start(scrapes(path, engine)) if (run := run_of(Page(pages, engine), k))]
