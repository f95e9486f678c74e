"""Progress bars on stderr, and loops that keep to a time limit."""

import contextlib
import time
from collections.abc import Callable, Iterator

from simlab.core.notes import long_job


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. Where stderr is no terminal, each tenth is a line instead."""
    if not show or not total:
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    columns = (TextColumn(label, markup=False), *Progress.get_default_columns()[1:])
    bar = Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False)
    with long_job(), bar:
        task, done = bar.add_task("", total=total), 0

        def advance(amount: int) -> None:
            nonlocal done
            bar.advance(task, amount)
            if not console.is_terminal and (done + amount) * 10 // total > done * 10 // total:
                console.out(f"{label}: {(done + amount) / total:.0%}", highlight=False)
            done += amount

        yield advance


def while_time_allows(turns: int, enough_s: float) -> Iterator[int]:
    """Yield each turn's number. After the first, stop if a turn would end past `enough_s` on `time.monotonic`."""
    began_s = time.monotonic()
    for turn in range(turns):
        now_s = time.monotonic()
        if turn and now_s + (now_s - began_s) / turn > enough_s:
            return
        yield turn
