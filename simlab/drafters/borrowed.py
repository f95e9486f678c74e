"""The drafter of another trace of the same outputs, so that one replay can hold several recorded drafters."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from simlab.drafters.base import Drafter, DrafterTraits
from simlab.drafters.methods import Cost
from simlab.drafters.table import DraftTable
from simlab.policies import Setting
from simlab.traces import RowGroup, Trace


def _request_keys(row_group: RowGroup) -> list[int]:
    prompt, output = row_group["prompt"], row_group["output"]
    rows = enumerate(row_group.ids)
    return [hash((prompt.row(row).tobytes() or name, output.row(row).tobytes())) for row, name in rows]


class Borrowed(Drafter):
    """`drafter` is the one that `trace` records, and `label` the name by which a policy picks it."""

    name = "borrowed"

    def __init__(self, label: str, trace: Trace, drafter: Drafter) -> None:
        self.label, self.trace, self.drafter, self.method = label, trace, drafter, drafter.method

    @cached_property
    def traits(self) -> DrafterTraits:
        return self.drafter.traits

    @property
    def spec(self) -> str:
        return self.label

    @property
    def cost(self) -> Cost:
        return self.drafter.cost

    @property
    def signals(self) -> Mapping[str, int]:
        return self.drafter.signals

    def estimates(self, setting: Setting) -> bool:
        return self.trace.header.synthetic or self.drafter.estimates(setting)

    def caveats(self, settings: list[Setting]) -> list[str]:
        return self.drafter.caveats(settings)

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        parts = enumerate(self.trace.outlines())
        return {key: (index, row) for index, part in parts for row, key in enumerate(_request_keys(part))}

    def _same_requests(self, row_group: RowGroup, *signals: str) -> RowGroup:
        """Return the row group's requests as this drafter's trace holds them, in whatever order that is."""
        indices, rows = np.array([self._places[key] for key in _request_keys(row_group)]).T
        columns = self.drafter.columns(self.trace.header, signals)
        parts = [self.trace.row_group(int(i), columns).table.take(rows[indices == i]) for i in np.unique(indices)]
        table = pa.concat_tables(parts).take(np.argsort(np.argsort(indices, kind="stable")))
        return RowGroup(self.trace.header, table, partial("{}, row {}".format, self.trace.source))

    def table(self, row_group: RowGroup) -> DraftTable:
        return self.drafter.table(self._same_requests(row_group))

    def signal(self, row_group: RowGroup, name: str) -> np.ndarray:
        return self.drafter.signal(self._same_requests(row_group, name), name)
