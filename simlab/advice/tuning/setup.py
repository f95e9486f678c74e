"""The engine's part of `tune`. The stages, the search and the decision are the same for every engine."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from simlab.core.notes import Note
from simlab.core.prompts import Prompt
from simlab.engines.base import Drafting, Engine
from simlab.hardware.profile import Profile
from simlab.recording.journal import Journal
from simlab.recording.plan import Item
from simlab.recording.workload import Workload
from simlab.traces import Trace

PLAIN = ""  # Plain decoding needs no flags.


class Source(NamedTuple):
    """A recording, with the profile that prices it. `model` is the name by which the engine loads its drafter."""

    trace: Trace
    profile: Profile
    model: str | None = None


@dataclass(frozen=True)
class Finalist:
    """One way to start the server. `drafter` and `policy` replay it on the source of that number, where they can."""

    kind: str
    settings: str
    estimate: float | None = None  # This is its speedup on the prompts that it was chosen on.
    drafter: str | None = None
    policy: str | None = None
    source: int = 0


class Unrecorded(NamedTuple):
    """A drafter that cannot be recorded, and so is run at a few lengths, up to `longest`."""

    kind: str
    drafting: Drafting
    longest: int


class Clock(Protocol):
    def end_s(self, stage: str | None = None) -> float:
        """Return the time, by `time.monotonic`, by which a stage should be done, or by which all must be."""

    def tell(self, text: str) -> None: ...


class Replays(Protocol):
    """What a setup may ask of the search."""

    sources: Sequence[Source]

    @property
    def rows(self) -> Any: ...

    def add(self, kind: str, drafters: Sequence[str], policies: Sequence[str], source: int = 0) -> Any: ...

    def has_time(self) -> bool: ...

    def runners_up(self, count: int) -> list[Finalist]: ...


class EngineSetup:
    """A target and its drafters on one engine, with the means to start their servers."""

    engine: Engine
    program: str  # This is what the report calls the server.
    concurrency = 1
    most_sources = 1

    def __init__(self, workload: Workload, deadline_s: float = math.inf) -> None:
        self.workload, self.deadline_s = workload, deadline_s
        self.start_s = 0.0  # A server takes about this long to start.
        self.heads: list[Unrecorded] = []
        self.notes: list[Note] = []

    def journal(self, folder: Path) -> Journal:
        raise NotImplementedError

    def sources(self, journal: Journal, prompts: list[Prompt], repeats: int, clock: Clock) -> list[Source]:
        """Record and profile. Every trace has the same outputs, and the first source is the one to report on."""
        raise NotImplementedError

    def explore(self, search: Replays) -> None:
        """Add the settings that the engine can run to the search."""
        raise NotImplementedError

    def rivals(self, search: Replays) -> list[Finalist]:
        """Return the settings to time beside the best of each kind."""
        raise NotImplementedError

    def lacks(self, settings: str) -> bool:
        """Return whether this build of the engine is without one of these flags."""
        return False

    def totals(self, settings: str, items: Sequence[Item]) -> list[list[float]]:
        """Start a server, and return each request's figures.

        Those are its tokens, drafted and accepted tokens, milliseconds after the first token, whether its output was as
        recorded, and milliseconds up to the first token.
        """
        raise NotImplementedError

    def rounds(self, settings: str, items: Sequence[Item]) -> list[Sequence[Sequence[float]]]:
        """Start a server, and return the drafted tokens, accepted tokens and milliseconds of each request's rounds."""
        raise NotImplementedError

    def command(self, settings: str) -> str:
        """Return the command that a user types to start a server with these settings."""
        raise NotImplementedError

    def arguments(self) -> list[object]:
        """Return the arguments of `simlab tune` that name this setup."""
        raise NotImplementedError


def journaled(journal: Journal | None, key: Any, work: Callable[[], Any]) -> Any:
    """Return the result of `work`, from the journal if an earlier run got that far."""
    item = Item(json.dumps(key), None, [])
    if journal and journal.has("timed", item):
        return journal.read("timed", item)
    outcome = work()
    if journal:
        journal.write("timed", outcome, item)
    return outcome


def items_of(trace: Trace) -> list[Item]:
    return [Item(one["id"], one.get("group"), one["prompt"], one["output"]) for one in trace.requests()]


def mean_context(items: Sequence[Item]) -> int:
    return sum(len(item.prompt) + len(item.output) // 2 for item in items) // len(items)
