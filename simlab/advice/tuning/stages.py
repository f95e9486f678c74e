"""The stages of one run of `tune`, each within its share of the time."""

import sys
import time
from pathlib import Path
from typing import Any

from simlab.advice.tuning.search import MOST_RUNS, Search, best_row, fit_head, head_finalists
from simlab.advice.tuning.setup import EngineSetup, Finalist, Source, items_of
from simlab.advice.tuning.timing import TOO_SHORT, Stopwatch
from simlab.core.errors import SimlabError, number_of
from simlab.core.files import OutputFolder, unwatched
from simlab.core.notes import Note, listening
from simlab.core.prompts import Prompt
from simlab.engines import shell
from simlab.hardware.caveats import noise_caveats
from simlab.hardware.profile import load_profile, short_name
from simlab.recording.journal import Journal
from simlab.recording.plan import Item

_REPORT = "report"
# Each stage should be done by this share of --minutes. Time that one leaves over goes to the next.
_ENDS = {"target": 0.15, "drafter": 0.3, "profile": 0.45, "search": 0.65, "timing": 0.93}
_REPORT_SECONDS = 20
_MOST_TIMED_SETTINGS = 6  # These are plain decoding, the finalists and their rivals.


def file_names(source: int) -> tuple[str, str]:
    """Return the names of a source's trace and profile."""
    number = f"-{source + 1}" if source else ""
    return f"trace{number}.parquet", f"profile{number}.toml"


class Stages:
    """Runs the stages on one clock. `notes` says what had to be left out for lack of time."""

    def __init__(
        self, setup: EngineSetup, journal: Journal, folder: OutputFolder, began_s: float, minutes: float, show: bool
    ) -> None:
        self.setup, self.journal, self.folder = setup, journal, folder
        self._began_s, self._minutes, self._show = began_s, minutes, show
        self.watch = Stopwatch(setup, journal)
        self.sources: list[Source] = []
        self.notes: list[Note] = []

    def end_s(self, stage: str | None = None) -> float:
        return self._began_s + 60 * self._minutes * _ENDS.get(stage or "", 1)

    def tell(self, text: str) -> None:
        if self._show:
            minutes = (time.monotonic() - self._began_s) / 60
            print(f"[{minutes:.1f} of {self._minutes:g} minutes] {text}", file=sys.stderr, flush=True)

    def ran_short(self, text: str) -> None:
        """Note something that was left out for lack of time."""
        self.notes.append(Note("out-of-time", text))

    def again(self, repeats: int) -> str:
        """Return the command that tunes these models with this many repeats, and twice the time."""
        more = ["--out", self.folder.path, "--repeats", repeats, "--minutes", f"{2 * self._minutes:g}"]
        return shell.join(["simlab", "tune", *self.setup.arguments(), *more])

    def record_and_profile(self, prompts: list[Prompt], repeats: int) -> None:
        self.tell(f"Recording up to {len(prompts)} prompts.")
        sources = self.setup.sources(self.journal, prompts, repeats, self)
        with self.folder.staged() as scratch:
            for number, source in enumerate(sources):
                trace_file, profile_file = file_names(number)
                source.trace.save(scratch / trace_file)
                source.profile.save(scratch / profile_file)
        self.sources = sources
        if (recorded := min(len(source.trace) for source in sources)) < len(prompts):
            self.ran_short(f"There was time for {recorded} of the {len(prompts)} prompts. --minutes allows more.")
        if repeats > 1 and "repeats" not in sources[0].profile.spread:
            self.ran_short("There was time to measure the profile only once, so its noise is not known.")
        self.notes += noise_caveats(sources[0].profile.model_copy(update={"name": file_names(0)[1]}))
        if self.setup.workload.temperature:
            text = "The profile is of greedy rounds. Sampling adds a little to each token that it leaves out."
            self.notes.append(Note("greedy-profile", text))

    def sources_of(self, items: list[Item]) -> list[Source]:
        """Return the sources with only these requests."""
        ids = {item.id for item in items}
        return [one._replace(trace=one.trace.select(lambda request: request["id"] in ids)) for one in self.sources]

    def plain_ms(self, item: Item) -> tuple[float, float]:
        """Return a request's time to its first token under plain decoding, and its time after that.

        The latter includes the prefills of the other requests that begin meanwhile.
        """
        profile, load = self.sources[0].profile, self.setup.concurrency
        prefill_ms = len(item.prompt) * profile.prefill_token_ms
        return prefill_ms, (len(item.output) - 1) * profile.batch.get(load, profile).target_ms + (load - 1) * prefill_ms

    def run_s(self, items: list[Item]) -> float:
        """Estimate how long one setting takes on these requests, if it is as fast as plain decoding."""
        each_ms, load = [sum(self.plain_ms(item)) for item in items], self.setup.concurrency
        filling_ms = 2 * max(each_ms) * (load > 1)  # Other requests fill the batch before and after them.
        return self.setup.start_s + (sum(each_ms) / load + filling_ms) / 1000

    def as_many_as_fit(self, items: list[Item], runs: int, seconds: float) -> list[Item]:
        """Return the first requests, as many as there is time for, or else as take no longer than a server's start."""
        most_s = max(seconds / runs, 2 * self.setup.start_s if seconds > 0 else 0)
        return items[: next((size for size in range(len(items), 0, -1) if self.run_s(items[:size]) <= most_s), 1)]

    def split(self, repeats: int) -> tuple[list[Item], list[Item]]:
        """Return the requests to choose on, and those to time on: a third, half of a few, or what time allows."""
        shared = set.intersection(*({item.id for item in items_of(source.trace)} for source in self.sources))
        items = [item for item in items_of(self.sources[0].trace) if len(item.output) > 2 and item.id in shared]
        if len(items) < 2:
            raise SimlabError(TOO_SHORT)
        most = max(len(items) // 3, min(len(items) // 2, 4))
        start_s = max(time.monotonic(), self.end_s("search") if self.setup.heads else 0)
        timed = self.as_many_as_fit(items[:most], repeats * _MOST_TIMED_SETTINGS, self.end_s("timing") - start_s)
        if len(timed) < most:
            prompts = number_of(len(timed), "prompt")
            self.ran_short(f"There was time to run the settings on {prompts}. --minutes allows more.")
        return items[len(timed) :], timed

    def choose(self, items: list[Item]) -> tuple[list[Finalist], Search, list[str]]:
        """Return the settings to time, the search behind them, and the sentences that explain a head's times."""
        self.tell(f"Replaying every setting on {number_of(len(items), 'prompt')}.")
        search, why, heads = Search(self.setup, self.sources_of(items), self.end_s("search")), [], self.setup.heads
        finalists = replayed = search.finalists()
        if not search.is_whole:
            self.ran_short("There was no time to replay every stack of drafters. --minutes allows more.")
        for done, head in enumerate(heads):
            seconds = (self.end_s("search") - time.monotonic()) / (len(heads) - done)
            some = self.as_many_as_fit(items, MOST_RUNS + 1, seconds)
            self.tell(f"Running the {head.kind} at a few lengths on {number_of(len(some), 'prompt')}.")
            advice = fit_head(self.watch, head, some, time.monotonic() + seconds, self._show)
            finalists = head_finalists(self.setup.engine, head, advice, next(iter(replayed), None)) + finalists
            why += [f"On the prompts that the {head.kind} was fitted to:", *advice.why] if advice.why else []
            text = (
                f"The {head.kind} cannot be replayed. Its prediction is a curve fitted to other prompts than it was "
                "timed on."
            )
            self.notes.append(Note("head-not-replayed", text))
        return [*finalists, *self.setup.rivals(search)], search, why

    def report(self, search: Search) -> Path | None:
        """Report on the first source: on its own drafter, or else on the best n-gram drafter."""
        from simlab.reporting.build import report

        trace, profile, out = (self.folder.path / name for name in (*file_names(0), _REPORT))
        if not len(rows := search.rows.query("source == 0")):
            return None
        if time.monotonic() + _REPORT_SECONDS > self.end_s():
            self.ran_short(f"There was no time for the report. `simlab report` makes one from {trace} and {profile}.")
            return None
        self.tell("Writing the report.")
        header = self.sources[0].trace.header
        policies = [f"static:k=1..{header.depth or 64}"]
        if header.depth and self.setup.engine.has_p_min:
            policies.append(f"llamacpp:max=1..{header.depth},p_min=0.1..0.9..0.1")
        drafter = short_name(header.drafter) if header.depth else "n-gram drafting"
        settings: dict[str, Any] = {"title": f"{short_name(header.target)} with {drafter}", "policies": policies}
        settings["drafter"] = None if header.depth else best_row(rows)["drafter"]
        try:
            with unwatched(), listening(lambda note: None):  # The page shows its own notes.
                hardware = load_profile(profile).model_copy(update={"name": self.setup.program})
                return report(trace, out, hardware=hardware, **settings)
        except SimlabError as error:
            self.notes.append(Note("no-report", f"No report was written. {error}"))
            return None
