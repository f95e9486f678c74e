"""Reads text as people save it: UTF-8, or UTF-16 with a byte order mark, and compressed if its name says so.

Bytes that are no character become U+FFFD, since engines cut characters in their logs. Where the text itself is the
data, as in prompts, `strict` refuses them instead. A table of numbers may also be in Windows-1252, as Excel saves it.
"""

import contextlib
import io
import re
import shutil
import stat
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.files.guard import PathLike, current_operation, guarded, note_input, plain_name
from simlab.core.files.output import cause, scratch_folder, writing_scratch
from simlab.core.files.unpacking import open_compressed
from simlab.core.limits import MAX_DOCUMENT_BYTES, MAX_LINE_CHARS, MAX_TOML_DEPTH

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CHUNK_BYTES = 2**17
# This matches a dotted key of too many parts. tomllib's time would grow with the square of their number.
_DEEP_KEY = re.compile(
    rf"""(?m)(?:^|[{{,])[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+') *+\. *+){{{MAX_TOML_DEPTH + 1}}}"""
)


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Protect `path` as an input, and turn a failure to read it into a message."""
    note_input(path)
    try:
        yield
    except OSError as error:
        raise SimlabError(f"Cannot read {path}: {cause(error)}.") from None


def _rereadable(path: Path) -> Path:
    """Return a path that can be read more than once. A pipe's content is kept in a file until the operation ends."""
    file_stat = path.stat()
    if stat.S_ISDIR(file_stat.st_mode):
        raise SimlabError(f"{path} is a folder. Give the name of a file.")
    if not stat.S_ISFIFO(file_stat.st_mode):
        return path.absolute()
    operation, key = current_operation(), (file_stat.st_dev, file_stat.st_ino)
    if operation is None:
        raise SimlabError(f"{path} is a pipe, which this function cannot read. Save its content as a file.")
    if key not in operation.pipes:
        copy = operation.cleanup.enter_context(scratch_folder()) / path.name
        with path.open("rb") as pipe, writing_scratch(), copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        operation.pipes[key] = copy
    return operation.pipes[key]


def _chunks(path: PathLike, unpack: bool = True) -> Iterator[bytes]:
    with reading(path):
        file = _rereadable(Path(path))
        with open_compressed(file, path) if unpack and plain_name(file) != file else file.open("rb") as stream:
            yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")


def table_encoding(path: PathLike) -> str:
    """Return the encoding of a table that has no byte order mark, going by its first lines."""
    chunk = next(_chunks(path), b"")
    sample = chunk if len(chunk) < _CHUNK_BYTES else chunk.rpartition(b"\n")[0]
    if sample.isascii():  # This saves loading the library.
        return "utf-8"
    from bs4.dammit import UnicodeDammit

    return str(UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252", "latin1"]).original_encoding)


def _decoded(chunks: Iterable[bytes], strict: bool, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the text a piece at a time, with every kind of line end as \\n."""
    import webencodings

    decoder = io.IncrementalNewlineDecoder(
        webencodings.IncrementalDecoder(encoding, "strict" if strict else "replace"), translate=True
    )
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


def _not_text(path: PathLike, first_line: int, error: UnicodeDecodeError) -> SimlabError:
    line = first_line + error.object.count(b"\n", 0, error.start)
    return SimlabError(
        f"{path}, line {line}: not UTF-8 text, or damaged. Save it as UTF-8, which Excel calls 'CSV UTF-8'. "
        "A gzipped file's name must end in .gz."
    )


def _without_colours(text: str) -> str:
    return _COLOURS.sub("", text) if "\x1b" in text else text


def _split(text: str) -> list[str]:
    """Return `text.split("\\n")`. Where lines are very long, as a trace's are, `find` is ten times as fast."""
    parts: list[str] = []
    start = 0
    while len(parts) < 16 and (end := text.find("\n", start)) >= 0:
        parts.append(text[start:end])
        start = end + 1
    return parts + (text[start:].split("\n") if len(parts) == 16 else [text[start:]])


def lines(
    path: PathLike, *, strict: bool = False, unpack: bool = True, encoding: str = "utf-8"
) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, and without its line end or terminal colours."""
    number, length = 1, 0
    unfinished: list[str] = []
    try:
        for text in _decoded(_chunks(path, unpack), strict, encoding):
            first, *rest = _split(text)
            unfinished.append(first)
            length += len(first)
            if length > MAX_LINE_CHARS:
                raise SimlabError(f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters.")
            if rest:
                whole = rest[:-1] if "\x1b" not in text else map(_without_colours, rest[:-1])
                yield from enumerate((_without_colours("".join(unfinished)), *whole), number)
                unfinished, length, number = rest[-1:], len(rest[-1]), number + len(rest)
    except UnicodeDecodeError as error:
        raise _not_text(path, number, error) from None
    if length:
        yield number, _without_colours("".join(unfinished))


def head(path: PathLike, chars: int) -> str:
    """Return the first `chars` characters, by which a file's format can be told."""
    text = ""
    for piece in _decoded(_chunks(path), strict=False):
        text += piece
        if len(text) >= chars:
            break
    return text[:chars]


@guarded()
def read_bytes(path: PathLike) -> bytes:
    """Return the whole file, unpacked."""
    with reading(path):
        size = Path(path).stat().st_size
    whole = io.BytesIO()
    for chunk in _chunks(path):
        if max(size, whole.tell() + len(chunk)) > MAX_DOCUMENT_BYTES:
            raise SimlabError(
                f"{path} holds over {MAX_DOCUMENT_BYTES >> 20} MiB, the limit for a file that is read whole. "
                "Split it, or use JSON Lines."
            )
        whole.write(chunk)
    return whole.getvalue()


def read_text(path: PathLike, *, strict: bool = False) -> str:
    """Return the whole text, without its last line end or terminal colours."""
    try:
        return _without_colours("".join(_decoded([read_bytes(path)], strict))).removesuffix("\n")
    except UnicodeDecodeError as error:
        raise _not_text(path, 1, error) from None


def read_toml(path: PathLike) -> dict[str, Any]:
    too_deep = SimlabError(f"{path} has tables or lists within each other past the limit of {MAX_TOML_DEPTH} levels.")
    if _DEEP_KEY.search(text := read_text(path)):
        raise too_deep
    try:
        fields = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SimlabError(
            f"{path} is not valid TOML: {error}. Write 'key = value' lines, with a point in decimals, "
            "quotes round text and # before a title."
        ) from None
    level: list[Any] = [fields]
    for _ in range(MAX_TOML_DEPTH + 1):
        holders = (item for item in level if isinstance(item, dict | list))
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    if level:
        raise too_deep
    return fields
