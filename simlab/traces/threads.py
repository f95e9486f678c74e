"""Threads that work on one row group while the next is read."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Threads(ThreadPoolExecutor):
    """Python's pools take no work once the main script has ended. A trace may still be saved then, by an `atexit`
    function or by another thread, so the caller does the work itself."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as error:
            if "interpreter shutdown" not in str(error):
                raise
        done: Future[Any] = Future()
        done.set_result(work(*args, **kwargs))
        return done
