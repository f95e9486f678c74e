"""A report's figures as files, drawn on the other cores while this process goes on.

matplotlib holds Python's lock as it draws, so threads would not help. loky's workers are new interpreters that do not
run the caller's script again, so a script needs no main guard. Nothing depends on a worker: whatever it fails to draw
is drawn here. Until then this process does not import matplotlib, which takes half a second.
"""

import base64
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import loky
import pandas as pd

from simlab.core.notes import Note, announce, listening
from simlab.simulation.sweeps.workers import core_count

Files = dict[str, bytes]  # The keys are the endings of the file names.
PDF, WIDE_PDF, PNG = "-1col.pdf", "-2col.pdf", ".png"
_MOST_WORKERS = 4  # Each takes about 150 MB and a second to start.


def _draw(name: str, data: pd.DataFrame, **options: Any) -> Any:
    return getattr(import_module("simlab.reporting.plots"), name)(data, **options)


def plot(name: str, **options: Any) -> Callable[..., Any]:
    """Return this function of `simlab.plots` with these options, without importing it yet."""
    return partial(_draw, name, **options)


class Planned(NamedTuple):
    name: str
    caption: str
    data: pd.DataFrame
    draw: Callable[..., Any]  # It takes the data and `ax`.
    title: str = ""
    topic: str = ""  # The figure goes under this heading.
    lead: bool = False  # Whether the page shows it at once.
    height: float | None = None  # This is in inches, and is set where it depends on the rows.


def drawn_files(planned: Planned, endings: tuple[str, ...] = (PDF, WIDE_PDF, PNG)) -> Files:
    """Draw the figure as a PDF at a paper's widths, and as a PNG for the page."""
    from simlab.reporting.plots.layout import files_of

    return files_of(partial(planned.draw, planned.data), endings, planned.height)


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _start_worker(style: dict[Any, Any]) -> None:
    import matplotlib

    matplotlib.rcParams.update(style)
    drawn_files(Planned("", "", pd.DataFrame({"length": [1], "runs": [1]}), plot("easy_runs")), (PDF,))  # It loads all.
    gc.freeze()


def _drawn_with_notes(planned: Planned, endings: tuple[str, ...]) -> tuple[Files, list[Note]]:
    notes: list[Note] = []
    with listening(notes.append):
        return drawn_files(planned, endings), notes


class FigurePool(contextlib.AbstractContextManager["FigurePool"]):
    """Takes figures with `add`, and gives their files with `finished`. `many` says that one worker is not enough.

    The workers start at once, so that they are ready by the time that the first figure is planned.
    """

    def __init__(self, endings: tuple[str, ...], many: bool) -> None:
        self._endings, self._figures = endings, list[tuple[Planned, Future[Any] | None]]()
        count = min(core_count() if many else 1, _MOST_WORKERS) if sys.executable and core_count() > 1 else 0
        # A worker ends with the report, so its collector need not walk the libraries' objects again and again.
        self._workers = [
            loky.ProcessPoolExecutor(1, initializer=gc.set_threshold, initargs=(500_000,)) for _ in range(count)
        ]
        # The caller's own style applies in the workers too. Reading the backend would load one.
        style = getattr(sys.modules.get("matplotlib"), "rcParams", {})
        for place in range(count):
            self._submit(place, _start_worker, {key: style[key] for key in style if key != "backend"})

    def _submit(self, place: int, *call: Any) -> Future[Any] | None:
        with contextlib.suppress(Exception):  # There is no worker, or it has failed.
            return self._workers[place % len(self._workers)].submit(*call)
        return None

    def add(self, planned: Planned) -> Planned:
        self._figures.append((planned, self._submit(len(self._figures), _drawn_with_notes, planned, self._endings)))
        return planned

    def finished(self) -> Iterator[Files]:
        """Yield the files of each figure, in the order in which they were added."""
        for planned, future in self._figures:
            # If the figure is at fault, drawing it here raises the error again.
            failed = future is None or future.exception()
            files, notes = future.result() if future and not failed else (drawn_files(planned, self._endings), [])
            announce(notes)
            yield files

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.shutdown(kill_workers=True)
