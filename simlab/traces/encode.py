"""Pack requests in the open form into row groups."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_SIGNAL_NUMBERS
from simlab.core.records import Record, json_bytes
from simlab.traces.columns import Columns, text_column
from simlab.traces.forms import form_of
from simlab.traces.forms.base import pack_trees
from simlab.traces.header import USUAL_SIGNALS, Header
from simlab.traces.row_group import RowGroup

GROUP_TOKENS = 65_536  # A row group ends at this many output tokens.
GROUP_VALUES = 8_000_000  # It also ends at this many numbers in all.

_COMMON_KEYS = {"id", "group", "prompt", "output", "text"}
# This key lists how many tokens the drafter put above each of the output's. No live decoder could know that.
TARGET_RANK = "target_rank"
NOT_SIGNALS = _COMMON_KEYS | {"draft", "passes", "extra", "at", "size", TARGET_RANK}


class LateSignals(SimlabError):
    """A request holds signals that the header and the first request do not."""

    def __init__(self, where: str, signals: dict[str, int]) -> None:
        super().__init__(f"{where}: the signal '{next(iter(signals))}' is not in the first request. Give it in all.")
        self.signals = signals


def signals_in(holder: dict[str, Any], where: str) -> dict[str, int]:
    """Return the width of each of a draft's signals, which are its lists with numbers for each drafted token."""
    draft, widths = holder.get("draft"), {}
    for name, values in holder.items():
        if name in USUAL_SIGNALS and values is not None:
            widths[name] = 0
        elif name in NOT_SIGNALS or not name.isidentifier() or name.startswith("branch_"):
            continue
        elif isinstance(values, list) and isinstance(draft, list) and len(values) == len(draft) > 0:
            if isinstance(values[0], int | float):
                widths[name] = 0
            elif isinstance(values[0], list) and all(isinstance(value, int | float) for value in values[0]):
                widths |= {name: len(values[0])} if values[0] else {}
    return widths


def with_signals_of(first: Record, header: Header) -> Header:
    """Return the header with the signals of the first request added."""
    where, request = first
    signals = header.signals | signals_in(form_of(header).first_draft(request), where)
    if (numbers := sum(max(width, 1) for width in signals.values())) > MAX_SIGNAL_NUMBERS:
        raise SimlabError(
            f"{where}: the signals have {numbers:,} numbers a token, over the limit of {MAX_SIGNAL_NUMBERS:,}. "
            "Keep fewer."
        )
    header = header.model_copy(update={"signals": signals})
    names = Counter(form_of(header).schema().names)
    for signal in signals:
        if any(names[column] > 1 for column in form_of(header).signal_columns(signal)):
            raise SimlabError(f"{where}: the signal '{signal}' has the name of another part of a request. Rename it.")
    return header


class _Packer:
    """A packer gathers requests into one row group."""

    def __init__(self, header: Header) -> None:
        self.header, self.form, self.schema = header, form_of(header), form_of(header).schema()
        self.columns = Columns(header, self.schema)
        self.texts: dict[str, list[Any]] = {name: [] for name in ("id", "group", "text", "extra")}
        self.places: list[str] = []

    def add(self, place: str, request: dict[str, Any]) -> None:
        form = self.form
        if request.get("id") is None:
            cause = "a second header. Join traces with `simlab merge`" if "simlab_trace" in request else "no 'id'"
            raise SimlabError(f"{place}: {cause}.")
        where = f"{place} (request '{request['id']}')"
        signals = signals_in(form.first_draft(request), where)
        if late := {name: width for name, width in signals.items() if name not in self.header.signals}:
            raise LateSignals(where, late)
        for name in ("prompt", "output"):
            self.columns.put(name, request.get(name, None if form.has_token_ids else []), f"'{name}'", where)
        form.pack(self.columns, request, where)
        packed = {*_COMMON_KEYS, *form.keys, *self.header.signals}
        if self.header.trees:
            pack_trees(self.columns, request.get("trees"), where)
            packed.add("trees")
        self.columns.end_request()
        extra = {key: value for key, value in request.items() if key not in packed}
        text, group = request.get("text"), request.get("group")
        pieces = isinstance(text, list) and len(text) == len(request.get("output", ()))
        if text is not None and not (pieces and all(map(isinstance, text, itertools.repeat(str)))):
            extra["text"], text = text, None
        self.texts["id"].append(str(request["id"]))
        self.texts["group"].append(None if group is None else str(group))
        self.texts["text"].append(text)
        self.texts["extra"].append(json_bytes(extra, where).decode() if extra else None)
        self.places.append(place)

    @property
    def full(self) -> bool:
        values = self.columns.values
        tokens = max(len(values[name]) for name in self.form.request_columns if name not in ("id", "prompt"))
        return tokens >= GROUP_TOKENS or sum(map(len, values.values())) >= GROUP_VALUES

    def row_group(self) -> RowGroup:
        columns = [
            text_column(self.texts[column.name], column.type)
            if column.name in self.texts
            else self.columns.lists(column.name)
            for column in self.schema
        ]
        return RowGroup(self.header, pa.Table.from_arrays(columns, schema=self.schema), self.places.__getitem__)


def pack(header: Header, requests: Iterable[Record]) -> Iterator[RowGroup]:
    packer = _Packer(header)
    for place, request in requests:
        packer.add(place, request)
        if packer.full:
            yield packer.row_group()
            packer = _Packer(header)
    if packer.places:
        yield packer.row_group()


class Threads(ThreadPoolExecutor):
    """A thread pool that falls back on the calling thread while the interpreter shuts down.

    Python's pools take no work once the main script has ended, but an `atexit` function or another thread may still
    save a trace then.
    """

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as error:
            if "interpreter shutdown" not in str(error):
                raise
        done: Future[Any] = Future()
        done.set_result(work(*args, **kwargs))
        return done
