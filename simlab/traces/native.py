"""Read and write the native file: Parquet, with one row for each request and the header in its metadata."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from simlab.core.errors import SimlabError
from simlab.core.files.unpacking import check_parquet
from simlab.core.records import Record, parse_json
from simlab.traces.encode import Threads, pack, with_signals_of
from simlab.traces.forms import form_of
from simlab.traces.header import Header, parse_header
from simlab.traces.row_group import RowGroup

_HEADER_KEY = b"simlab"


@contextlib.contextmanager
def _reporting_damage(label: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SimlabError(f"{label} is cut short or damaged. Copy or record it again. ({error})") from None


def has_header(path: Path) -> bool:
    """Say whether a Parquet file is a trace."""
    with _reporting_damage(str(path)):
        return _HEADER_KEY in (parquet.read_metadata(path).metadata or {})


def write_native(path: Path, header: Header, requests: Iterable[Record], label: str) -> None:
    """Check the requests and write them, a row group at a time."""
    requests = iter(requests)
    first = next(requests, None)
    if first is None:
        raise SimlabError(f"{label} is an empty trace: it holds no requests.")
    header = with_signals_of(first, header)
    write_row_groups(path, header, pack(header, itertools.chain([first], requests)))


def write_row_groups(path: Path, header: Header, row_groups: Iterable[RowGroup]) -> None:
    """Check the row groups and write them."""
    schema = form_of(header).schema().with_metadata({_HEADER_KEY: json.dumps(header.fields())})
    floats = [f"{name}.list.element" for name in schema.names if schema.field(name).type == pa.list_(pa.float64())]
    options = {"compression": "zstd", "use_dictionary": False, "use_byte_stream_split": floats or False}
    with (
        parquet.ParquetWriter(path, schema, write_statistics=False, write_page_checksum=True, **options) as writer,
        Threads(1) as background,  # It compresses one row group while the next is read.
    ):
        written = background.submit(lambda: None)
        for row_group in row_groups:
            form_of(header).check(row_group)
            written.result()
            written = background.submit(writer.write_table, row_group.table, len(row_group))
        written.result()


def read_layout(path: Path, label: str) -> tuple[Header, parquet.FileMetaData]:
    """Return the file's header and its Parquet metadata, once its columns are checked against the header."""
    with _reporting_damage(label):
        metadata = parquet.read_metadata(path)
        schema = metadata.schema.to_arrow_schema()
        text = (metadata.metadata or {}).get(_HEADER_KEY, b"").decode()
    fields = parse_json(text, f"{label}, header") if text else None
    if not isinstance(fields, dict):
        raise SimlabError(f"{label} is a Parquet file but no simlab trace: it has no simlab header.")
    header = parse_header(fields, label)
    for column in form_of(header).schema():
        if schema.get_field_index(column.name) < 0 or schema.field(column.name).type != column.type:
            raise SimlabError(f"{label}: the column '{column.name}' is missing, or is not of type {column.type}.")
    if not metadata.num_rows:
        raise SimlabError(f"{label} is an empty trace: it holds no requests.")
    return header, metadata


def read_group(
    path: Path, label: str, metadata: parquet.FileMetaData, index: int, columns: list[str] | None
) -> pa.Table:
    with (
        _reporting_damage(label),
        parquet.ParquetFile(path, metadata=metadata, page_checksum_verification=True) as file,
    ):
        check_parquet(path, f"{label}, row group {index + 1},", metadata, [index])
        table = file.read_row_group(index, columns, use_threads=False)
        for column in table.columns:
            if column.type in (pa.string(), pa.list_(pa.string())):
                column.validate(full=True)  # Parquet's reader does not check that text is UTF-8.
        return table
