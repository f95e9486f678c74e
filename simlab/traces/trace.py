"""A trace is a header and its requests, which are read a row group at a time."""

import contextlib
import copy
import itertools
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from simlab.core import bundled
from simlab.core.errors import SimlabError, public, suggest
from simlab.core.files import PathLike, atomic, note_input, plain_name, same_file, several, writing_scratch
from simlab.core.files.scratch import process_folder
from simlab.core.limits import check_range
from simlab.core.records import Record, begins_with, filled_lines, is_parquet, json_lines
from simlab.traces import encode
from simlab.traces.encode import LateSignals, with_signals_of
from simlab.traces.forms import form_of
from simlab.traces.header import FORMAT_VERSION, Header, parse_header
from simlab.traces.native import read_group, read_layout, write_native, write_row_groups
from simlab.traces.row_group import RowGroup, offsets_of, prompt_keys

_BULK_BYTES = 2**22  # A file in the open form is worth reading in bulk from this size on.


def _row_place(label: str, first_row: int, row: int) -> str:
    return f"{label}, row {first_row + row + 1}"


class Trace:
    """A recording on disk. Open one with `load_trace`, or build one with `Trace.from_requests`."""

    def __init__(self, path: Path, source: str | None = None) -> None:
        self.path = path  # This is always a native file.
        self.source = source or str(path)  # This is what the user called the trace.
        self.name = plain_name(self.source).name.removesuffix(".parquet").removesuffix(".jsonl")
        self.header, self._metadata = read_layout(path, self.source)
        self.form = form_of(self.header)
        sizes = [self._metadata.row_group(index).num_rows for index in range(self._metadata.num_row_groups)]
        self._first_rows = [0, *itertools.accumulate(sizes)]
        self._whole: Trace | None = None
        self.is_checked = False  # If true, this process wrote the file, and so has checked every column.

    @classmethod
    def from_records(cls, header: Header, records: Iterable[Record], source: str) -> "Trace":
        """Check the requests, and keep them in a temporary file for as long as the trace lives."""
        return cls._written_by(lambda path: write_native(path, header, records, source), source)

    @classmethod
    def _written_by(cls, write: Callable[[Path], None], source: str) -> "Trace":
        with writing_scratch():
            descriptor, name = tempfile.mkstemp(suffix=".parquet", dir=process_folder())
        os.close(descriptor)
        try:
            with writing_scratch():
                write(Path(name))
            trace = cls(Path(name), source)
        except BaseException:
            Path(name).unlink()
            raise
        trace.is_checked = True
        weakref.finalize(trace, Path(name).unlink, missing_ok=True)
        return trace

    @classmethod
    def from_requests(
        cls, header: Header | dict[str, Any], requests: Iterable[dict[str, Any]], name: str = "trace"
    ) -> "Trace":
        """Build a trace from a header and requests in the open form (docs/formats.md)."""
        if not isinstance(header, Header):
            header = parse_header({"simlab_trace": FORMAT_VERSION, **header}, name)
        return cls.from_records(header, ((_row_place(name, 0, i), request) for i, request in enumerate(requests)), name)

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __repr__(self) -> str:
        return f"<Trace {self.name}: {len(self)} requests, {self.header.kind}>"

    @property
    def row_group_count(self) -> int:
        return len(self._first_rows) - 1

    def first_row_group(self) -> "Trace":
        """Return a view of the first row group alone, as a sample."""
        view = copy.copy(self)
        view._first_rows = self._first_rows[:2]
        view._whole = self  # This keeps a temporary file alive.
        return view

    def row_group(self, index: int, columns: list[str] | None = None) -> RowGroup:
        """Read and check one row group, with all its columns or only those named."""
        table = read_group(self.path, self.source, self._metadata, index, columns)
        row_group = RowGroup(self.header, table, partial(_row_place, self.source, self._first_rows[index]))
        self.form.check(row_group)
        return row_group

    def row_groups(self, columns: list[str] | None = None) -> Iterator[RowGroup]:
        """Yield each row group in turn, with all its columns or only those named. This takes little memory."""
        return (self.row_group(index, columns) for index in range(self.row_group_count))

    def outlines(self, *columns: str) -> Iterator[RowGroup]:
        """Yield each row group with only its requests' ids, prompts and outputs, and any further `columns`."""
        return self.row_groups([*self.form.request_columns, *columns])

    def rough_tokens(self, with_prompts: bool = False) -> int:
        """Estimate the output tokens of the whole trace, and perhaps the prompts' too, from its first row group."""
        first = next(self.outlines())
        return int(first.tokens.sum() + (first["prompt"].sizes.sum() if with_prompts else 0)) * self.row_group_count

    @cached_property
    def mean_context(self) -> tuple[float, float]:
        """The prompt's tokens and the output's that come before the mean output token."""
        totals = np.zeros(3)
        for part in self.outlines():
            tokens = part.tokens.astype(float)
            totals += tokens.sum(), tokens @ part["prompt"].sizes, tokens @ tokens / 2
        prompt, output = (totals[1:] / max(totals[0], 1)).tolist()
        return prompt, output

    def requests(self) -> Iterator[dict[str, Any]]:
        """Yield each request in the open form."""
        return (self.form.unpack(row_group, row) for row_group in self.row_groups() for row in range(len(row_group)))

    def request(self, request_id: str) -> dict[str, Any]:
        """Return the request with this id, in the open form."""
        index, row = self.find(request_id)
        return self.form.unpack(self.row_group(index), row)

    def find(self, request_id: str) -> tuple[int, int]:
        """Return the row group and the row of a request."""
        known: list[str] = []
        for index in range(self.row_group_count):
            ids = read_group(self.path, self.source, self._metadata, index, ["id"])["id"].to_pylist()
            if request_id in ids:
                return index, ids.index(request_id)
            known = known or ids[:100]
        raise SimlabError(f"{self.source} has no request '{request_id}'. {suggest(request_id, known)}")

    def take(self, rows: Sequence[int], name: str | None = None) -> "Trace":
        """Return a trace of the requests with these numbers, counted from 0, in this order."""
        # A part of a shard is no shard, so `merge` must not take it for one.
        header = Header.model_validate({key: value for key, value in self.header.fields().items() if key != "shard"})
        source = name or f"{self.name}-part"
        return self._written_by(lambda path: write_row_groups(path, header, _taken(self, rows, header)), source)

    def select(self, keep: Callable[[dict[str, Any]], object], name: str | None = None) -> "Trace":
        """Return the requests for which `keep` is true. It is given each one's `id`, `group`, `prompt` and `output`."""
        tables = (part.table.select(["id", "group", "prompt", "output"]) for part in self.outlines("group"))
        requests = (request for table in tables for request in table.to_pylist())
        return self.take([row for row, request in enumerate(requests) if keep(request)], name)

    def split(self, share: float = 0.5, seed: int = 0) -> tuple["Trace", "Trace"]:
        """Return a random `share` of the prompts, and the rest. Those of one prompt or one chat stay together."""
        if not 0 < share < 1:
            raise SimlabError(f"The share to split off must lie between 0 and 1, but is {share}.")
        keys = chat_keys(self)
        prompts = drawn_prompts(keys, seed)
        if len(prompts) < 2:
            raise SimlabError(f"{self.source} has only one prompt, so it cannot be split.")
        is_first = np.isin(keys, prompts[: min(max(round(share * len(prompts)), 1), len(prompts) - 1)])
        first, rest = np.flatnonzero(is_first).tolist(), np.flatnonzero(~is_first).tolist()
        return self.take(first, f"{self.name}-train"), self.take(rest, f"{self.name}-test")

    def shuffled(self, seed: int = 0) -> "Trace":
        """Return the same trace, under the same name, with its requests in a random order."""
        check_range("--seed", seed, 0, 2**32)
        by_prompt = np.argsort(all_prompt_keys(self), kind="stable")
        return self.take(np.random.default_rng(seed).permutation(by_prompt).tolist(), self.source)

    def save(self, path: PathLike, *, keep_old: bool = False) -> None:
        """Write the open form if the name ends in .jsonl or .jsonl.gz, and the native file otherwise. With `keep_old`,
        an earlier file of that name is kept beside it."""
        if plain_name(path).suffix.lower() == ".jsonl":
            self.export(path, keep_old=keep_old)
            return
        with atomic(path, "trace", keep_old=keep_old, compress=False) as scratch:
            shutil.copyfile(self.path, scratch)

    def export(self, path: PathLike, *, keep_old: bool = False) -> None:
        """Write the open JSON Lines form."""
        if same_file(path, self.path):
            raise SimlabError(f"{path} is the file that this trace is read from. Give the output another name.")
        with (
            atomic(path, "trace", keep_old=keep_old) as scratch,
            scratch.open("w", encoding="utf-8", newline="\n") as file,
        ):
            for fields in itertools.chain([self.header.fields()], self.requests()):
                file.write(json.dumps(fields, separators=(",", ":")) + "\n")


TraceLike = Trace | PathLike


def is_plain_export(path: PathLike) -> bool:
    """Say whether the file is an uncompressed export. Release 0.1.0 wrote those even under a name like t.jsonl.gz."""
    return begins_with(path, b'{"simlab_trace":')


def _load_in_bulk(path: Path, header: Header, first: Record) -> Trace:
    from simlab.traces.bulk import pack_lines

    header = with_signals_of(first, header)
    texts = filled_lines(path, strict=True, unpack=not is_plain_export(path))
    row_groups = pack_lines(header, first[1], itertools.islice(texts, 1, None))
    return Trace._written_by(lambda scratch: write_row_groups(scratch, header, row_groups), str(path))


def _load_open_form(path: Path) -> Trace:
    late: dict[str, int] = {}
    in_bulk = path.stat().st_size >= _BULK_BYTES
    while True:
        records = json_lines(path, strict=True, unpack=not is_plain_export(path))
        top = next(records, None)
        if top is None:
            raise SimlabError(f"{path} is empty: a trace has a header line, then one request a line.")
        header = parse_header(top[1], top[0])
        header = header.model_copy(update={"signals": header.signals | late})
        first = list(itertools.islice(records, 1))
        if in_bulk and first and header.kind == "autoregressive":
            with contextlib.suppress(SimlabError):  # Whatever is wrong, the ordinary reader will name it.
                return _load_in_bulk(path, header, first[0])
            in_bulk = False
        try:
            return Trace.from_records(header, itertools.chain(first, records), str(path))
        except LateSignals as error:
            late |= error.signals


@public
def load_trace(trace: TraceLike) -> Trace:
    """Open a native file, an open JSON Lines file or a bundled trace."""
    if isinstance(trace, Trace):
        note_input(trace.path, "trace")
        return trace
    path = bundled.locate("trace", trace, bundled.traces())
    return Trace(path, str(trace)) if is_parquet(path) else _load_open_form(path)


def all_prompt_keys(trace: Trace) -> np.ndarray:
    return np.concatenate([prompt_keys(part) for part in trace.outlines()])


def chat_keys(trace: Trace) -> np.ndarray:
    """Return each request's prompt key, or for a later turn that of its chat's first.

    Requests with one key are not independent, so they are resampled, held out and split together. A trace that is all
    one chat can only speak of that chat, so there each turn keeps its own key.
    """
    parts = [(part.ids, prompt_keys(part)) for part in trace.outlines()]
    ids, own = [name for names, _ in parts for name in names], np.concatenate([keys for _, keys in parts])
    if not any(name.rpartition("/")[2].isdecimal() for name in ids if "/" in name):
        return own
    keys, key_of = own.copy(), dict(zip(ids, own.tolist()))
    turns = (part.extra(row).get("turn") for part in trace.outlines("extra") for row in range(len(part)))
    for row, (name, turn) in enumerate(zip(ids, turns)):
        if (chat := name.removesuffix(f"/{turn}")) != name:
            keys[row] = key_of.setdefault(chat, key_of.get(f"{chat}/1", own[row]))
    return keys if len(np.unique(keys)) > 1 else own


def drawn_prompts(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return the distinct prompts in a random order, which does not depend on the order of the file."""
    check_range("--seed", seed, 0, 2**32)
    return np.random.default_rng(seed).permutation(np.unique(keys))


def request_groups(trace: Trace) -> list[str]:
    """Return each request's group, or "(none)" where it has none."""
    return [group or "(none)" for part in trace.outlines("group") for group in part.groups]


def in_group(trace: Trace, group: str | Sequence[str] | None) -> Trace:
    """Return the requests of one group or of several, or all of them if no group is named."""
    if group is None or not (wanted := several(group)):
        return trace
    groups = request_groups(trace)
    for name in wanted:
        if name not in groups:
            raise SimlabError(f"{trace.source} has no group '{name}'. {suggest(name, dict.fromkeys(groups))}")
    return trace.take([row for row, name in enumerate(groups) if name in wanted], trace.source)


def _taken(trace: Trace, rows: Sequence[int], header: Header) -> Iterator[RowGroup]:
    """Yield the row groups of these requests, which are all held in memory meanwhile."""
    wanted = np.array(rows, np.int64)
    if not len(wanted):
        raise SimlabError(f"No request of {trace.source} is chosen, and a trace cannot be empty.")
    if wanted.min() < 0 or wanted.max() >= len(trace) or len(np.unique(wanted)) < len(wanted):
        raise SimlabError(f"{trace.source} has the requests 0 to {len(trace) - 1}. Take each at most once.")
    chosen, tokens, prompts, first = [], [], [], 0
    for row_group in trace.row_groups():
        here = np.isin(np.arange(first, first + len(row_group)), wanted)
        chosen.append(row_group.table.filter(pa.array(here)))
        tokens.append(row_group.tokens[here])
        prompts.append(row_group["prompt"].sizes[here])
        first += len(row_group)
    table, order = pa.concat_tables(chosen), np.argsort(np.argsort(wanted))
    group_of = offsets_of(np.concatenate(tokens)[order])[:-1] // encode.GROUP_TOKENS
    group_of += offsets_of(np.concatenate(prompts)[order])[:-1] // encode.GROUP_VALUES
    for part in np.split(order, np.flatnonzero(np.diff(group_of)) + 1):
        yield RowGroup(header, table.take(part), partial("{}, row {}".format, trace.source))
