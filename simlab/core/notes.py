"""Notes: what a user should know beside a result.

A function that works out a result returns its notes with it. A note that belongs to no result, such as one on how a
file was read, goes to `notify`. Either way it reaches the user through the public call that is under way, which warns
of each note once. Code tells notes apart by their fields, and never by their wording.

The command line holds the notes back until it has printed its answer. Only a long job shows them sooner.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, Self, get_args

# "info" says how simlab ran, "caveat" bears on the figures, and "void" means that the figures are those of no real pair
# of models on a real machine.
Severity = Literal["info", "caveat", "void"]


class SimlabWarning(UserWarning):
    """A caveat on a result that is still given. Its `args[0]` is the `Note`."""


class Note(str):
    """The text of a note, which is its `finding` and then the `step` that the user can take about it, if any.

    `code` names its kind, and `subject` the profile, policy or file that it is about, if any.
    """

    code: str
    finding: str
    subject: str
    severity: Severity
    step: str
    listing: tuple[str, tuple[str, ...]] | None = None  # A note from `listed` keeps its pattern and its items.

    def __new__(cls, code: str, text: str, subject: object = "", severity: Severity = "caveat", step: str = "") -> Self:
        note = super().__new__(cls, f"{text} {step}" if step else text)
        note.code, note.finding, note.subject, note.severity, note.step = code, text, str(subject), severity, step
        return note

    def __reduce__(self) -> tuple[Any, ...]:
        return Note, (self.code, self.finding, self.subject, self.severity, self.step), {"listing": self.listing}

    def applying_to(self, cases: str) -> "Note":
        """Return the note, opening with the cases for which it holds."""
        return Note(self.code, f"For {cases}: {self.finding}", self.subject, self.severity, self.step)


def listed(code: str, pattern: str, items: Iterable[str], subject: object) -> Note:
    """Return a note that lists items at the last `{}` of its pattern. `distinct` joins such notes on one subject."""
    *others, last = names = tuple(dict.fromkeys(items))
    before, _, after = pattern.rpartition("{}")
    note = Note(code, before + " or ".join(filter(None, (", ".join(others), last))) + after, subject)
    note.listing = pattern, names
    return note


def distinct(notes: Iterable[Note]) -> list[Note]:
    """Return the notes without repeats, and with the lists of one kind and subject joined."""
    kept: dict[object, Note] = {}
    for note in notes:
        key = (note.code, note.subject) if note.listing else note
        if note.listing and key in kept and (earlier := kept[key].listing):
            note = listed(note.code, earlier[0], earlier[1] + note.listing[1], note.subject)
        kept[key] = note
    return list(kept.values())


def as_notes(texts: Iterable[str], code: str, subject: object) -> list[Note]:
    """Turn plain texts, such as a plug-in's caveats, into notes. Those that are notes already stay as they are."""
    return [text if isinstance(text, Note) else Note(code, text, subject) for text in texts]


def briefly(notes: Iterable[Note]) -> list[str]:
    """Return the notes' texts, the gravest first. Notes that differ only in their subjects share one text."""
    alike: dict[tuple[str, str], list[Note]] = {}
    for note in sorted(notes, key=lambda note: -get_args(Severity).index(note.severity)):
        alike.setdefault((note.code, note.replace(note.subject, "\0", 1) if note.subject else note), []).append(note)
    return [
        f"{first} The same holds for {', '.join(note.subject for note in others)}." if others else first
        for first, *others in alike.values()
    ]


_listener: ContextVar[Callable[[Note], None] | None] = ContextVar("listener", default=None)


def _warn(note: Note) -> None:
    # Python shows the line that a warning is about. That should be the user's call, and no line of simlab's.
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("simlab", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(SimlabWarning(note), stacklevel=level)


@contextlib.contextmanager
def listening(deliver: Callable[[Note], None]) -> Iterator[None]:
    """Within this block, hand each distinct note to `deliver` as it arises, in place of a warning."""
    seen: set[Note] = set()

    def once(note: Note) -> None:
        if note not in seen:
            seen.add(note)
            deliver(note)

    token = _listener.set(once)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def collecting() -> Iterator[list[Note]]:
    """Gather the notes that arise within this block. Each still reaches the user."""
    notes, deliver = list[Note](), _listener.get() or _warn

    def keep(note: Note) -> None:
        notes.append(note)
        deliver(note)

    with listening(keep):
        yield notes


class _Held(list[Note]):
    """The notes that wait to be shown."""

    def __init__(self, show: Callable[[list[Note]], None]) -> None:
        self.show, self.long_jobs = show, 0

    def add(self, note: Note) -> None:
        self.append(note)
        if self.long_jobs:
            self.release()

    def release(self) -> None:
        notes, self[:] = list(self), []
        if notes:
            self.show(notes)


_held: ContextVar[_Held | None] = ContextVar("held", default=None)


@contextlib.contextmanager
def holding(show: Callable[[list[Note]], None]) -> Iterator[None]:
    """Hand the block's notes to `show` as it ends, even if it fails, apart from those that a `long_job` has shown."""
    token = _held.set(held := _Held(show))
    try:
        with listening(held.add):
            yield
    finally:
        _held.reset(token)
        held.release()


@contextlib.contextmanager
def long_job() -> Iterator[None]:
    """Show the notes so far, and the block's own as they arise, while the user can still stop the work."""
    if (held := _held.get()) is None:
        held = _Held(lambda notes: None)  # Nothing is held back, as a program's warnings come at once.
    held.release()
    held.long_jobs += 1
    try:
        yield
    finally:
        held.long_jobs -= 1


def warning_once() -> contextlib.AbstractContextManager[None]:
    """Warn of each distinct note in the block, unless an outer block is listening already."""
    return contextlib.nullcontext() if _listener.get() else listening(_warn)


def notify(code: str, text: str, subject: object = "", severity: Severity = "caveat") -> None:
    """Pass a note to the public call that is under way."""
    announce([Note(code, text, subject, severity)])


def announce(notes: Iterable[Note]) -> list[Note]:
    """Show a result's notes to the user, and return them without repeats. A public function calls this as it ends."""
    shown, deliver = distinct(notes), _listener.get() or _warn
    for note in shown:
        deliver(note)
    return shown
