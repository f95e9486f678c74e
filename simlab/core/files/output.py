"""The one way to write a file: whole or not at all, and never over an input."""

import contextlib
import errno
import filecmp
import itertools
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from simlab.core.errors import SimlabError
from simlab.core.files.guard import (
    PathLike,
    check_not_input,
    note_output,
    note_written,
    plain_name,
    same_file,
    status,
)
from simlab.core.files.scratch import claimed
from simlab.core.notes import notify


def cause(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a failure to write `path` into a message."""
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError) and is_stdout(path):
            raise  # The reader has left, as `| head` does, which needs no message.
        raise SimlabError(f"Cannot write {path}: {cause(error)}.") from None


@contextlib.contextmanager
def writing_scratch() -> Iterator[None]:
    """Turn a failure to write in the folder for temporary files into a message."""
    try:
        yield
    except OSError as error:
        raise SimlabError(
            f"Cannot write a temporary file in {tempfile.tempdir or 'any of the usual folders'}: {cause(error)}. "
            "Make room there, or set TMPDIR to a folder that has room."
        ) from None


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. Code that writes in it should do so under `writing_scratch`."""
    with contextlib.ExitStack() as stack:
        with writing_scratch():
            [folder] = stack.enter_context(claimed(Path(tempfile.gettempdir()), ""))
            folder.mkdir(mode=0o700)
        yield folder


def _is_open_as(path: PathLike, descriptor: int) -> bool:
    file_stat = status(path)
    with contextlib.suppress(OSError):
        return (
            file_stat is not None
            and not stat.S_ISCHR(file_stat.st_mode)
            and os.path.samestat(file_stat, os.fstat(descriptor))
        )
    return False


def is_stdout(path: PathLike) -> bool:
    """Return whether this is the pipe or the file to which standard output goes."""
    return _is_open_as(path, 1)


def is_stream(path: PathLike) -> bool:
    """Return whether this is a pipe, a device or a file that the shell opened. Those are written to, not replaced."""
    file_stat = status(path)
    if file_stat is None or stat.S_ISDIR(file_stat.st_mode):
        return False
    by_descriptor = str(Path(path).parent) in ("/dev/fd", "/proc/self/fd")
    return not stat.S_ISREG(file_stat.st_mode) or by_descriptor or _is_open_as(path, 1) or _is_open_as(path, 2)


def check_output(path: PathLike, kind: str = "result") -> None:
    """Refuse a name under which no file can safely be written."""
    check_not_input(path, kind)
    if is_stream(path):
        return
    target = Path(os.path.realpath(path))
    with writing(path):
        if target.is_dir():
            raise SimlabError(f"{path} is a folder. Give the name of a file.")
        if target.is_symlink():
            raise OSError(errno.ELOOP, "")
        if target.exists() and not os.access(target, os.W_OK):
            raise SimlabError(f"{path} is write-protected. Give the output another name.")
        folder = next(parent for parent in target.parents if parent.exists())
        if not folder.is_dir():
            raise SimlabError(f"Cannot write {path}: {folder} is a file, not a folder.")
        if not os.access(folder, os.W_OK):
            raise SimlabError(f"Cannot write {path}: the folder {folder} is write-protected.")


def reserve(*paths: PathLike, kind: str = "result") -> None:
    """Check an operation's output files before its work starts. From then on, none of them can be read as an input."""
    taken: dict[str, PathLike] = {}
    for path in paths:
        check_output(path, kind)
        note_output(path)
        if (real := os.path.realpath(path)) in taken and not is_stream(path):
            raise SimlabError(f"The outputs {taken[real]} and {path} are one file. Give each its own name.")
        taken[real] = path


def _is_recording(path: Path) -> bool:
    """Return whether this is a native trace that was recorded by running models."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        return b'"versions": {' in (parquet.read_metadata(path).metadata or {}).get(b"simlab", b"")
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        return False


def _keep_beside(old: Path) -> Path:
    """Give a file a second name, which a pattern such as shard-*.parquet does not match."""
    plain = plain_name(old).name
    names = (old.with_name(f"{plain}.old{number}{old.name.removeprefix(plain)}") for number in itertools.count(1))
    # A run that was killed here has made the link already.
    kept = next(name for name in names if not os.path.lexists(name) or (same_file(name, old) and not name.is_symlink()))
    try:
        if not kept.exists():
            kept.hardlink_to(old)
    except OSError:  # Some file systems have no hard links.
        old.rename(kept)
    return kept


def _replace(target: Path, new: Path, keep_old: bool) -> None:
    kept = None
    if target.exists():
        with new.open("r+b") as file:
            os.fsync(file.fileno())  # Otherwise a power cut could leave neither file.
        with contextlib.suppress(OSError):
            shutil.copymode(target, new)
        if (keep_old or _is_recording(target)) and not filecmp.cmp(target, new, shallow=False):
            kept = _keep_beside(target)
    new.replace(target)
    if kept:
        text = f"{target.name} existed already. The earlier file is kept beside it, as {kept}."
        notify("old-file-kept", text, target, severity="info")


def _copy_to_stream(source: Path, stream: PathLike) -> None:
    descriptor = next((number for number in (1, 2) if _is_open_as(stream, number)), None)
    if descriptor and sys.stdout:
        sys.stdout.flush()
    with source.open("rb") as file, open(descriptor or stream, "ab", closefd=not descriptor) as sink:
        shutil.copyfileobj(file, sink)


def _compress(source: Path, packed: Path) -> None:
    import pyarrow as pa

    with source.open("rb") as file, pa.output_stream(packed) as sink:
        shutil.copyfileobj(file, sink)


@contextlib.contextmanager
def atomic(path: PathLike, kind: str = "result", *, keep_old: bool = False, compress: bool = True) -> Iterator[Path]:
    """Yield a scratch path, whose content goes to `path` only if the block ends without an error.

    A symbolic link is followed, a pipe or a device is written to, and a name such as t.jsonl.gz is compressed. An
    existing file that differs is kept beside the new one if it is a recording, or with `keep_old`. `kind` may be
    "trace" or "hardware profile", since a program may save one of those over the one that it loaded.
    """
    check_output(path, kind)
    stream, target = is_stream(path), Path(os.path.realpath(path))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder()) if stream else target.parent
        with writing_scratch() if stream else writing(path):
            folder.mkdir(parents=True, exist_ok=True)
            suffix = plain_name(path).suffix[:16]
            scratch, packed = stack.enter_context(claimed(folder, suffix, suffix + Path(path).suffix[:16]))
            yield scratch
            if compress and plain_name(path) != Path(path):
                _compress(scratch, packed)
                packed.replace(scratch)
        with writing(path):
            if stream:
                _copy_to_stream(scratch, path)
            else:
                _replace(target, scratch, keep_old)
                note_written(target, kind)


def write_text(path: PathLike, text: str, kind: str = "result") -> None:
    with atomic(path, kind) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)
