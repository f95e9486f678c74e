"""A folder of results, such as a report, which may also hold files of the user's own."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from simlab.core.errors import SimlabError
from simlab.core.files.guard import PathLike, guarded, note_output, unwatched
from simlab.core.files.output import atomic, check_output, write_text, writing
from simlab.core.files.scratch import claimed, clear_litter
from simlab.core.files.text import read_text, reading

LISTING = "simlab-files.json"  # It holds the name and the SHA-256 of each file that simlab has put in the folder.


def sha256(path: PathLike) -> str:
    with reading(path), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class OutputFolder:
    """A folder in which simlab replaces what it wrote before, and nothing else.

    `names` are files that are sure to be written, so that a clash is refused before the work starts. `is_simlabs`
    recognises simlab's files by name where the folder has no listing. It also recognises the `unlisted` files, whose
    content depends on the folder's path. Leaving those out gives the same results the same listing anywhere.
    """

    def __init__(
        self,
        path: PathLike,
        names: Sequence[str] = (),
        is_simlabs: Callable[[str], bool] = lambda name: False,
        unlisted: Sequence[str] = (),
    ) -> None:
        self.path, self._unlisted = Path(path), unlisted
        with writing(path), unwatched():
            if self.path.exists() and not self.path.is_dir():
                raise SimlabError(f"--out {path} is a file. Give a folder.")
            check_output(self.path / LISTING)
            self._listed, self._outgoing = self._listing()
            if not self._listed and any(map(is_simlabs, names)):
                unlisted = [file.relative_to(path).as_posix() for file in self.path.rglob("*") if file.is_file()]
            self._listed |= {name: sha256(self.path / name) for name in unlisted if is_simlabs(name)}
            for name in names:
                self._check(name)
                note_output(self.path / name)

    def _foreign_file_error(self, name: str) -> SimlabError:
        return SimlabError(
            f"{self.path / name} was not written by simlab, and would be lost. Give --out a new folder, such as "
            f"{self.path / 'simlab'}, or move that file."
        )

    def _listing(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the digests of simlab's files, and those of any that an interrupted run was about to replace."""
        if not (self.path / LISTING).exists():
            return {}, {}
        text = read_text(self.path / LISTING)
        try:
            listing = json.loads(text)
            return dict(listing["simlab_files"]), dict(listing.get("outgoing", {}))
        except (ValueError, TypeError, KeyError):
            raise self._foreign_file_error(LISTING) from None

    def _write_listing(self) -> None:
        listing = {"simlab_files": {name: text for name, text in self._listed.items() if name not in self._unlisted}}
        listing |= {"outgoing": self._outgoing} if self._outgoing else {}
        write_text(self.path / LISTING, json.dumps(listing, indent=1, sort_keys=True) + "\n")

    def _check(self, name: str) -> None:
        check_output(self.path / name)
        if (self.path / name).exists() and name not in self._listed:
            raise self._foreign_file_error(name)

    @contextlib.contextmanager
    def staged(self, outdated: Callable[[str], bool] = lambda name: False) -> Iterator[Path]:
        """Yield an empty folder, whose files all move into this one if the block succeeds, or else none do.

        A file that the user has edited since simlab wrote it is kept beside the new one. An unedited one that is not
        written again is deleted if it is `outdated`, where it could be taken for one of the new results.
        """
        with guarded(), writing(self.path):
            Path(os.path.realpath(self.path)).mkdir(parents=True, exist_ok=True)
            for part in {Path(name).parent for name in self._listed}:
                clear_litter(Path(os.path.realpath(self.path / part)))
            with claimed(Path(os.path.realpath(self.path)), "") as [scratch]:
                scratch.mkdir()
                yield scratch
                with unwatched():
                    self._move_in(scratch, outdated)

    def _move_in(self, scratch: Path, outdated: Callable[[str], bool]) -> None:
        # The deepest files go first, so that a page appears after what it links to.
        files = sorted((file for file in scratch.rglob("*") if file.is_file()), key=lambda file: -len(file.parts))
        new = {file.relative_to(scratch).as_posix(): sha256(file) for file in files if file != scratch / LISTING}
        old = {name: sha256(self.path / name) for name in new if (self.path / name).is_file()}
        changed = [name for name in new if new[name] != old.get(name)]
        for name in changed:
            self._check(name)
        unedited = {name: old[name] for name in old if old[name] in (self._listed.get(name), self._outgoing.get(name))}
        self._listed, self._outgoing = self._listed | new, self._outgoing | unedited
        # The listing goes first: if the moves are interrupted, the next run still knows both versions of every file.
        self._write_listing()
        for name in changed:
            with atomic(self.path / name, keep_old=name not in unedited, compress=False) as place:
                shutil.move(scratch / name, place)
        for name in [name for name in self._listed if name not in new and outdated(name)]:
            file = self.path / name
            is_within = Path(os.path.realpath(file)).is_relative_to(os.path.realpath(self.path))
            if is_within and file.is_file() and sha256(file) == self._listed[name]:
                file.unlink()
                del self._listed[name]
        self._outgoing = {name: digest for name, digest in self._outgoing.items() if name not in new}
        self._write_listing()
