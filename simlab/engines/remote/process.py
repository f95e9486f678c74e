"""A server's process that simlab starts, calls until a deadline, and always stops."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from simlab.core.errors import SimlabError
from simlab.engines.remote.client import Client, NoAnswer, Rejected

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_SILENT_SECONDS = 3600  # A server that is silent for this long has hung.
_LOG_TAIL_BYTES = 2**20
_OUT_OF_MEMORY = re.compile(r"out of memory|outofdevicememory|(?:failed to|unable to|cannot) allocate|bad_alloc", re.I)
_ERROR_LINE = re.compile(r"error|failed|must |not supported|not compatible|invalid|unknown|assert|^\S+ E ", re.I)


class OutOfTime(SimlabError):
    """The time that was allowed has passed."""


def _parent_death_hook(number: int) -> Callable[[], Any] | None:
    """Return a call that makes Linux signal the child if simlab dies with no chance to stop it. Elsewhere, None."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, number)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


class ServerProcess(Client):
    """A server that runs within a `with` block. After `deadline_s`, by `time.monotonic`, a call raises `OutOfTime`.

    Messages begin with `title`. A subclass says how the server is started.
    """

    retries = 0
    headers = {"Connection": "close"}  # With no retry, a kept connection might be one that the server is closing.
    memory_cure: ClassVar[str]
    death_signal: ClassVar[int] = 9  # On Linux, the process gets this signal if simlab is killed.

    def __init__(self, title: str, deadline_s: float) -> None:
        self._title, self._deadline_s = title, deadline_s

    def _prepare(self) -> dict[str, Any]:
        """Set up the client for the server's address, and return the arguments of `subprocess.Popen`."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._seconds_left()
        arguments = self._prepare()
        with contextlib.ExitStack() as held:
            self._log = held.enter_context(tempfile.TemporaryFile("a+b"))
            self._child = subprocess.Popen(
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
                preexec_fn=_parent_death_hook(self.death_signal),
                **arguments,
            )
            held.callback(self._stop)
            while not self._is_ready():
                time.sleep(0.05)
            self._held = held.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def _stop(self) -> None:
        """Kill the server, which has nothing to save, and its group, since the program may be a wrapper script."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._child.kill()
            else:
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def _seconds_left(self) -> float:
        if (left_s := self._deadline_s - time.monotonic()) <= 0:
            raise OutOfTime("The time ran out.")
        return min(left_s, _SILENT_SECONDS)

    def _is_ready(self) -> bool:
        if self._child.poll() is not None:
            raise self._failure("stopped as it started")
        self.silent_s = self._seconds_left()
        with contextlib.suppress(Rejected, NoAnswer):
            list(super()._pieces("/health", None))
            return True
        return False

    def log(self) -> str:
        """Return the end of what the server has printed."""
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
        return self._log.read().decode(errors="replace")

    def complaints(self) -> str:
        """Return the last lines of the log that report errors, each on a new, indented line."""
        lines = self.log().splitlines()
        errors = dict.fromkeys(self._safe(line) for line in lines if _ERROR_LINE.search(line))
        return "".join(f"\n  {line}" for line in list(errors)[-6:])

    def _failure(self, what: str) -> SimlabError:
        complaints, status = self.complaints(), self._child.poll()
        if _OUT_OF_MEMORY.search(complaints):
            cause = f"It ran out of memory. {self.memory_cure}"
        elif status in (-9, 137):
            cause = f"It was killed, as the system does when memory runs out. {self.memory_cure}"
        elif status in (-4, 132):
            cause = "It was built for another kind of processor."
        else:
            cause = "" if status is None else f"Its exit status was {status}."
        log = f" Its log says:{complaints}" if complaints else ""
        return SimlabError(f"{self._title} {what}. {cause}".strip() + log)

    def _rejection(self, path: str, status: int, text: str) -> Rejected:
        fix = ". Give a larger -c" if "context size" in text.lower() else ""  # Only llama-server says this.
        error = Rejected(self._failure(f"refused a request: {self._safe(text)}{fix}"))
        error.status = status
        return error

    def _pieces(self, path: str, body: dict[str, Any] | None) -> Iterator[bytes]:
        self.silent_s = self._seconds_left()
        try:
            for piece in super()._pieces(path, body):
                self._seconds_left()
                yield piece
        except NoAnswer:
            raise self.broken_off() from None

    def broken_off(self) -> SimlabError:
        self._seconds_left()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        return self._failure("stopped answering" if self._child.poll() is None else "died")
