"""Limits how much a compressed or a Parquet file may unpack to, so that a few bytes cannot ask for gigabytes."""

import functools
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.files.guard import PathLike
from simlab.core.limits import MAX_UNPACKED_PARQUET_BYTES, MAX_UNPACKED_TEXT_BYTES, MAX_UNPACKING_RATIO

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12, "BYTE_ARRAY": 4}
_SHARING_ENCODINGS = {"RLE_DICTIONARY", "PLAIN_DICTIONARY", "DELTA_BYTE_ARRAY"}  # These store a repeated text once.


def most_unpacked_bytes(packed_bytes: int, floor_bytes: int | None = None) -> int:
    return max(floor_bytes or MAX_UNPACKED_TEXT_BYTES, MAX_UNPACKING_RATIO * packed_bytes)


def _too_large(label: PathLike, floor_bytes: int, fix: str) -> SimlabError:
    return SimlabError(
        f"{label} unpacks to over {floor_bytes >> 20} MiB and over {MAX_UNPACKING_RATIO} times the file's size, which "
        f"is the limit. If it is meant to be so large, {fix}."
    )


@functools.lru_cache(256)  # Readers pass over a file many times. `changed_ns` serves only as part of the key.
def _unpacks_within(file: Path, changed_ns: int, most_bytes: int) -> bool:
    import pyarrow as pa

    with pa.input_stream(file) as stream:
        while most_bytes >= 0 and (size := stream.read_buffer(2**20).size):
            most_bytes -= size
    return most_bytes >= 0


def open_compressed(file: Path, label: PathLike) -> Any:
    """Open a file that its suffix shows to be packed, unless it unpacks to too much.

    Unpacking it first is far quicker than meeting the limit line by line.
    """
    import pyarrow as pa

    file_stat = file.stat()
    if not _unpacks_within(file, file_stat.st_mtime_ns, most_unpacked_bytes(file_stat.st_size)):
        raise _too_large(label, MAX_UNPACKED_TEXT_BYTES, "unpack it first")
    return pa.input_stream(file)


def check_archive(file: Any, label: PathLike) -> None:
    """Refuse an open zip file that unpacks to too much. Python unpacks no member past the size that it states."""
    members = zipfile.ZipFile(file).infolist()
    if sum(member.file_size for member in members) > most_unpacked_bytes(Path(label).stat().st_size):
        raise _too_large(label, MAX_UNPACKED_TEXT_BYTES, "save it as CSV")


def _text_bytes(values: Any) -> int:
    """Return the size of the texts in an Arrow array, counting each use of a dictionary's entry."""
    import pyarrow as pa
    from pyarrow import compute

    if pa.types.is_dictionary(values.type):
        return compute.sum(compute.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    if pa.types.is_struct(values.type):
        return sum(map(_text_bytes, values.flatten()))
    return _text_bytes(values.values) if pa.types.is_nested(values.type) else values.nbytes


def _shared_text_sizes(path: PathLike, metadata: Any, group: int, column: int, most_bytes: int) -> Iterable[int]:
    """Yield the unpacked size of each batch of a column of repeated texts, without unpacking much of it."""
    from pyarrow import parquet

    chunk = metadata.row_group(group).column(column)
    is_delta, names = "DELTA_BYTE_ARRAY" in chunk.encodings, [chunk.path_in_schema]
    rows = max(most_bytes // 8 // chunk.total_uncompressed_size, 1) if is_delta else 2**20
    with parquet.ParquetFile(path, metadata=metadata, read_dictionary=None if is_delta else names) as file:
        for batch in file.reader.iter_batches(rows, [group], [column], use_threads=False):
            yield _text_bytes(batch.column(0))


def _check_footer(path: PathLike, metadata: Any, groups: list[int]) -> None:
    """Raise an error if a column's entry in the footer is damaged.

    pyarrow aborts the process when asked about such a column, but raises an error when it plans to read it. So let it
    plan, on a file that is closed before it can read. A Python file that raises an error would not do: pyarrow keeps
    that error for ever, with all the callers' variables.
    """
    import pyarrow as pa
    from pyarrow import parquet

    with pa.OSFile(str(path)) as file:
        table = parquet.ParquetFile(file, metadata=metadata, pre_buffer=True)
    try:
        table.reader.read_row_groups(groups, use_threads=False)
    except pa.ArrowInvalid as error:
        if "closed file" not in str(error):
            raise


def check_parquet(path: PathLike, label: PathLike, metadata: Any, groups: list[int]) -> None:
    """Refuse row groups that together unpack to too much.

    The footer gives their sizes, except for a column of repeated texts, which is measured if it could pass the limit.
    """
    _check_footer(path, metadata, groups)
    most_bytes = left = most_unpacked_bytes(Path(path).stat().st_size, MAX_UNPACKED_PARQUET_BYTES)
    shared: dict[tuple[int, int], int] = {}  # This is the most that each column of repeated texts could hold.
    for group in groups:
        chunks = metadata.row_group(group)
        for column in range(chunks.num_columns):
            chunk = chunks.column(column)
            value_bytes = _VALUE_BYTES.get(chunk.physical_type) or metadata.schema.column(column).length
            left -= max(chunk.total_uncompressed_size, chunk.num_values * value_bytes, 0)
            if chunk.physical_type == "BYTE_ARRAY" and _SHARING_ENCODINGS.intersection(chunk.encodings):
                shared[group, column] = chunk.num_values * chunk.total_uncompressed_size
    if 0 <= left < sum(shared.values()):
        places = (place for place, size in shared.items() if size > 0)
        for size in (size for place in places for size in _shared_text_sizes(path, metadata, *place, most_bytes)):
            if (left := left - size) < 0:
                break
    if left < 0:
        raise _too_large(label, MAX_UNPACKED_PARQUET_BYTES, "split it, or save it as JSON Lines")
