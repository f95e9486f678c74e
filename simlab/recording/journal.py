"""Keeps finished work in a folder beside the trace until the trace is saved, so that a killed run can resume."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.files import (
    PathLike,
    atomic,
    is_stream,
    read_text,
    reading,
    scratch_folder,
    unwatched,
    write_text,
    writing,
)
from simlab.core.files.guard import SCRATCH_PREFIX
from simlab.core.notes import notify
from simlab.core.records import parse_json
from simlab.recording.plan import Item, Support

_LOCK = "simlab.lock"
_RUN_FILES = ("settings.json", "target.json", "drafter.json")
_REQUEST_FILE = re.compile(r".+-[0-9a-f]{24}\.(json|npz)")


@contextlib.contextmanager
def destination(out: PathLike | None, resumes: bool = True) -> Iterator[tuple[Path, Path]]:
    """Yield the path of a recording's trace, and its journal's folder. All names of one trace share a folder.

    With no `out`, where that is a pipe, or unless it `resumes`, the journal lasts only as long as the `with` block.
    """
    with scratch_folder() as scratch:
        path = scratch / "trace" if out is None else Path(out)
        real = Path(os.path.realpath(path)) if path.is_symlink() else path
        beside = real if resumes and not is_stream(path) else scratch / "trace"
        yield path, beside.with_name(f"{beside.name}.partial")


class Journal:
    """A journal's folder, which one recording locks until its `with` block ends. Other files in it are left alone."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self._written = set(_RUN_FILES)
        self._lock = filelock.FileLock(folder / _LOCK, blocking=False)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise SimlabError(
                    f"Another recording is running into {folder.with_suffix('')}. Wait for it, or choose another --out."
                ) from None
            except NotImplementedError:
                message = f"{folder} is on a file system without locks. Run only one recording into it at a time."
                notify("no-locks", message, folder, severity="info")
        try:
            self._resume(json.loads(json.dumps(settings)))
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock.is_locked:
            with contextlib.suppress(OSError):
                (self.folder / _LOCK).unlink()
            self._lock.release()
        with contextlib.suppress(OSError):
            self.folder.rmdir()  # This succeeds only if the folder is empty.

    def _resume(self, settings: dict[str, Any]) -> None:
        try:
            before = self.read("settings")
        except SimlabError:
            before = None
        if not isinstance(before, dict) or not settings.keys() & {"kind", "dtype"} <= before.keys():
            if path := next(filter(Path.exists, (self.folder / name for name in _RUN_FILES)), None):
                raise SimlabError(f"{path} is damaged, or was not written by simlab. Move it, or choose another --out.")
        elif before != settings and any(_REQUEST_FILE.fullmatch(path.name) for path in self.folder.iterdir()):
            key = next(key for key in {**settings, **before} if before.get(key, ...) != settings.get(key, ...))
            raise SimlabError(
                f"{self.folder} holds an unfinished recording with {key} = {before.get(key)!r}, not "
                f"{settings.get(key)!r}. Run the first command again to finish it, choose another --out, or delete "
                "that folder."
            )
        self.write("settings", settings)

    def _path(self, name: str, item: Item | None, suffix: str = ".json") -> Path:
        return self.folder / (f"{name}-{item.key}{suffix}" if item else name + suffix)

    def has(self, name: str, item: Item) -> bool:
        return self._path(name, item).exists()

    def has_support(self, item: Item) -> bool:
        return self._path("support", item, ".npz").exists()

    def left(self, stage: str, items: list[Item]) -> list[Item]:
        """Return the requests that have not been through this stage."""
        left = [item for item in items if not self.has(stage, item)]
        if len(left) < len(items):
            message = f"Resuming: {len(items) - len(left)} of {len(items)} requests have their {stage} already."
            notify("resuming", message, severity="info")
        return left

    def read(self, name: str, item: Item | None = None) -> Any:
        path = self._path(name, item)
        if item is None:
            self._written.add(path.name)
        with unwatched():
            return parse_json(read_text(path), str(path)) if path.exists() else None

    def write(self, name: str, value: Any, item: Item | None = None) -> None:
        path = self._path(name, item)
        write_text(path, json.dumps(value, separators=(",", ":")))
        if item is None:
            self._written.add(path.name)

    def write_support(self, item: Item, support: Support) -> None:
        ids, probs = zip(*support)
        with atomic(self._path("support", item, ".npz")) as scratch:
            np.savez(scratch, ids=np.concatenate(ids), probs=np.concatenate(probs), sizes=[len(row) for row in ids])

    def read_support(self, item: Item) -> Support:
        path = self._path("support", item, ".npz")
        with unwatched(), reading(path), np.load(path) as stored:
            edges = np.cumsum(stored["sizes"])[:-1]
            return list(zip(np.split(stored["ids"], edges), np.split(stored["probs"], edges)))

    def discard(self) -> None:
        """Remove the files that the journal wrote, once the trace is saved."""
        with writing(self.folder):
            for path in list(self.folder.iterdir()):
                name = path.name
                if name in self._written or _REQUEST_FILE.fullmatch(name) or name.startswith(SCRATCH_PREFIX):
                    path.unlink()
        self.__exit__()
