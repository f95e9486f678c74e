"""Settle each column's role from its heading and its values, and read its figures in one unit."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from simlab.core.columns import IGNORE, heading_key
from simlab.core.errors import SimlabError
from simlab.core.quantities import CLOSE, Figure, Unit, decimal_mark, not_a_number, shown_mark
from simlab.engines.sweep_tables import cells
from simlab.engines.sweep_tables.cells import CellSetting
from simlab.engines.sweep_tables.grids import CellGrid
from simlab.engines.sweep_tables.headings import ACCEPTANCES, MEASURES, TIMES, Heading, heading

LONGEST_UNNAMED = 64  # A larger figure is no draft length, unless its column is clearly named as one.
_FASTEST_TOKEN_MS = 0.2  # Where every time of a token is below this and has no unit, the times are seconds.
_SMALL = ("tokens_per_round", "accepted_per_round", "acceptance_rate", "speedup", "p_min")  # These have no thousands.
_COUNTS = ("accepted", "drafted", "rounds", "concurrency", "topk", "width")
UNNAMED_SPEED = "unnamed speed"  # This is the role of a column that could be a speed or a time.
_OF_A_TOKEN = ("ms_per_token", "tok_s", "ms_per_round")
_SINGLE = ("k", "width", "topk", "p_min", "concurrency", "request_rate", "engine", "group", "drafter")
# Each role's figures may have a unit of these kinds.
_KINDS = {
    "ms_per_token": ("time", "token_time"),
    "ms_per_round": ("time", "round_time"),
    "latency": ("time",),
    "tok_s": ("speed",),
    "throughput": ("speed",),
    "request_throughput": ("request_rate",),
    "request_rate": ("request_rate",),
    "speedup": ("ratio", "share"),
    "acceptance_rate": ("share",),
    "p_min": ("share",),
}
_ROLE_OF_KIND = {"speed": "tok_s", "token_time": "ms_per_token", "round_time": "ms_per_round", "ratio": "speedup"}
_DURATION = re.compile(r"\b(?:latency|e2el?|duration|elapsed|wall|(?:total|run|generation|gen) time|mm? ss)\b")
_OF_ALL_REQUESTS = re.compile(r"\b(?:throughput|total|aggregate|output)\b(?!.*\b(?:user|request)\b)")


@dataclass(eq=False)
class Column:
    """A column with its role, which is empty while simlab does not know it."""

    title: str
    cells: list[str]
    places: list[str]
    heading: Heading
    role: str = ""
    is_given: bool = False
    unit: Unit | None = None  # A figure with no unit of its own has this one.
    mark: str | None = None
    arm: CellSetting = field(default_factory=CellSetting)  # This is what a measure's heading says of its runs.

    @cached_property
    def figures(self) -> list[Figure]:
        return [figure for cell in self.cells for figure in cells.figures(cell)]

    @property
    def kinds(self) -> set[str]:
        return {figure.unit.kind for figure in self.figures if figure.unit}

    def role_at(self, row: int) -> str:
        """Return the role of one cell of speeds, which its own unit may change, as in '1.6x' under '40 t/s'."""
        units = [figure.unit for figure in cells.figures(self.cells[row]) if figure.unit]
        if self.role not in TIMES or not units or units[-1].kind in _KINDS[self.role]:
            return self.role
        kind = "ratio" if units[-1].kind == "share" else units[-1].kind
        if self.heading.unit and kind != "ratio":  # The cell contradicts its heading, and `value` refuses it.
            return self.role
        return _ROLE_OF_KIND.get(kind, "ms_per_token" if kind == "time" else self.role)

    def value(self, row: int, cell: str | None = None) -> float | None:
        """Return a cell's figure in its role's unit, or the mean of several close ones. `cell` is a part of it."""
        cell, where, role = self.cells[row] if cell is None else cell, self.places[row], self.role_at(row)
        if cells.is_empty(cell):
            return None
        if role == "speedup" and (change := re.match(r"([-+−–]) ?(.*%)", cell)):
            share = self.value(row, change[2].replace("%", "")) or 0
            return 1 + share / (100 if change[1] == "+" else -100)
        if not (figures := cells.figures(re.sub(r"^[a-z]+ ?=? ?(?=\d)", "", cell) if role in _COUNTS else cell)):
            raise not_a_number(cell, self.title, where)
        values = []
        for figure in figures:
            unit = figure.unit or figures[-1].unit or self.unit
            if unit and (unit.kind not in _KINDS.get(role, ()) or (role, unit.kind) == ("speedup", "share")):
                raise SimlabError(f"{where}: {cell!r:.40} under '{self.title}' has a unit that is not its column's.")
            if not unit and role in TIMES and role != "speedup" and len({f.unit for f in self.figures} - {None}) > 1:
                raise SimlabError(f"{where}: {cell!r:.40} under '{self.title}' has no unit, and the others differ.")
            mark = ("," if "," in figure.text else ".") if role in _SMALL else self.mark
            if role in _COUNTS and not mark and figure.is_ambiguous:
                mark = max(figure.readings, key=figure.readings.__getitem__)
            values.append(figure.value(mark, self.title, where) * (unit.scale if unit else 1))
        if max(values) > CLOSE * min(values):
            raise SimlabError(
                f"{where}: {self.title} is {cell!r:.40}, which is several figures. Give one, such as their mean."
            )
        return float(f"{sum(values) / len(values):.15g}")  # So 70% is exactly 0.7.

    def sizes(self) -> list[float]:
        """Return the smallest reading of each figure, by which a role can be judged before the marks are known."""
        return [min(figure.readings.values()) for figure in self.figures]


class TableColumns(list[Column]):
    """A table's columns. `given` has the role that the user gives to a heading, by its key."""

    def __init__(self, grid: CellGrid, given: Mapping[str, str], where: str) -> None:
        places = [place for place, _ in grid.rows]
        for place, title in enumerate(grid.headings):
            column = Column(title, [row[place] for _, row in grid.rows], places, heading(title))
            column.role = given.get(heading_key(title), "")
            column.is_given = bool(column.role)
            if title or any(column.cells):
                self.append(column)
        self.where = where
        for column in self:  # Clear headings come first, since the others are judged beside them.
            if not column.is_given and column.heading.roles and "?" not in column.heading.roles[0]:
                column.role = column.heading.roles[0]
        for column in sorted(self, key=lambda column: "accepted" not in column.heading.roles):
            fitting = (role.rstrip("?") for role in column.heading.roles if self._agrees(column, role))
            column.role = column.role or next(fitting, "")
        self._keep_one_of_each()
        self._settle_arms()
        self._find_unnamed_speeds(grid.title)
        shown = shown_mark(figure for column in self.having(*MEASURES, "p_min") for figure in column.figures)
        for column in self:
            column.mark = decimal_mark(column.figures, shown, usual_point=grid.separator != ";")
            if column.role in _COUNTS and any(size % 1 for size in column.sizes()):
                column.mark = None  # A count has no decimals.
            if column.role in MEASURES:
                self._settle_unit(column)

    def having(self, *roles: str) -> list[Column]:
        return [column for role in roles for column in self if column.role == role]

    def _accepting_rows(self) -> Iterator[int]:
        for column in self.having(*ACCEPTANCES):
            for row, cell in enumerate(column.cells):
                if any(max(figure.readings.values()) not in (0, 1, 100) for figure in cells.figures(cell)):
                    yield row

    def _agrees(self, column: Column, role: str) -> bool:
        """Return whether a column's values can be those of a role that its heading only suggests."""
        filled, sizes = [cell for cell in column.cells if not cells.is_empty(cell)], column.sizes()
        if role == "k?":
            lengths = [cells.setting(cell).k for cell in column.cells]
            is_length = 0 < max(k or 0 for k in lengths) <= LONGEST_UNNAMED and not self.having("k")
            is_flat = len(set(lengths)) == 1 and len(lengths) > 1 and column.heading.name == "n"  # It counts repeats.
            return is_length and not is_flat and all(lengths[row] != 0 for row in self._accepting_rows())
        if role == "drafted?":
            return bool(self.having("accepted")) and max(sizes, default=0) > 0
        if role == "acceptance_rate?":
            is_marked = "%" in column.title or any(re.search("[%/]", cell) for cell in filled)
            return is_marked or (max(sizes, default=0) <= 1 and any(size % 1 for size in sizes))
        if role in ("group?", "condition?"):  # 'Prompt' may be the prefill's speed, and 'GPU' the share in use.
            is_measured = all(
                figure.unit or not min(figure.readings.values()).is_integer() for figure in column.figures
            )
            return not (is_measured and len(column.figures) == len(filled) and 2 * len(set(filled)) > len(filled) > 1)
        if role == "request_rate?":  # A rate that was set comes again with each setting, and a measured one does not.
            return len(set(filled)) <= len(filled) / 2 or all(size.is_integer() for size in sizes)
        if role == "latency?" and any(":" in figure.text for figure in column.figures):
            return self._holds_durations(column)
        if role == "repeat?":
            return all(re.fullmatch(r"(?:r|run|rep|trial|seed|try)?[ _#-]*\d+", cell.lower()) for cell in filled)
        if role == "concurrency?":
            return not self.having("concurrency") and all(re.fullmatch(r"\d[\d.,]*", cell) for cell in filled)
        return "?" not in role or 2 * sum(bool(cells.figures(cell)) for cell in filled) > len(filled)

    def _holds_durations(self, column: Column) -> bool:
        """Return whether figures such as 0:25 say how long a run took. Under 'time', 14:05 may say when it began."""
        if _DURATION.search(column.heading.name):
            return True
        return not self.having(*TIMES) and any(re.match("00?:", figure.text) for figure in column.figures)

    def _keep_one_of_each(self) -> None:
        """Leave a role that a table has once to the column that the user names, or else to the first."""
        for role in _SINGLE:
            ranked = sorted(self.having(role), key=lambda column: (not column.is_given, column.heading.name != role))
            for column in ranked[1:]:
                column.role = "condition" if role == "group" else ""
        for named in (column for column in self.having(*_OF_A_TOKEN) if column.is_given):
            for column in (column for column in self.having(*TIMES) if not column.is_given):
                if column.heading.qualifier and column.heading.roles == named.heading.roles:
                    column.role = named.role  # It is a sibling, as in a table side by side.
                elif column.role in _OF_A_TOKEN and not column.heading.qualifier:
                    column.role = IGNORE

    def _settle_arms(self) -> None:
        """Read what each heading says of its runs, and let the unit of a speed's cells overrule its heading."""
        for column in self:
            column.arm = cells.setting(column.heading.qualifier or column.heading.name * (column.role == "setting"))
            if column.arm.is_bare or column.heading.name in ("no", "n/a"):  # 'No.' numbers the rows.
                column.arm = CellSetting(rest=column.heading.name)
            if column.role == "tok_s" and not (column.is_given or column.heading.unit) and column.kinds == {"time"}:
                is_short = all(figure.unit.scale <= 1 for figure in column.figures if figure.unit)
                column.role = "ms_per_token" if is_short else "latency"
        times = self.having(*TIMES, "baseline")
        if len(times) == 1 and times[0].is_given and times[0].arm.k == 0:
            times[0].arm = CellSetting()
        for column in self.having("acceptance_rate") if not times else ():
            if column.heading.name == "ar" and any(other.arm.k or other.arm.method for other in self):
                column.role = "baseline"  # Beside the names of drafters, AR is autoregressive decoding.
        for column in self.having("baseline"):
            column.role, column.arm = "", CellSetting(0)

    def _find_unnamed_speeds(self, title: str) -> None:
        """Give a role to the columns of figures whose headings name only a setting or a workload.

        It comes from their cells' unit, from a speed beside them, or from the table's title or its corner.
        """
        numeric = [one for one in self if one.role in ("", "setting") and one.figures and one.heading.name]
        numeric = [column for column in numeric if not (column.is_given and column.role)]
        speeds, is_paired = self.having(*TIMES[:-1]), any(column.arm.k == 0 for column in numeric)
        has_own_speed = any(column.arm.k != 0 and not column.arm.k and not column.is_given for column in speeds)
        captions = [(column.role, column.heading.unit) for column in speeds]
        captions += [(one.roles[0].rstrip("?"), one.unit) for one in map(heading, (self[0].title, title)) if one.roles]
        caption = next((one for one in captions if one[0] in TIMES), None)
        for column in numeric:
            arm, kind = column.arm, min(column.kinds) if len(column.kinds) == 1 else None
            is_setting = arm.k or (is_paired and not column.heading.condition and (arm.method or not arm.rest))
            is_arm = arm.k == 0 or (is_setting and not has_own_speed)
            if kind in _ROLE_OF_KIND and (is_arm or not speeds):
                column.role = _ROLE_OF_KIND[kind]
            elif is_arm:
                column.role, column.unit = caption or ("latency" if kind == "time" else UNNAMED_SPEED, None)

    def _settle_unit(self, column: Column) -> None:
        kinds = _KINDS.get(column.role, ())
        units = {figure.unit for figure in column.figures if figure.unit}
        stated = [column.heading.unit, column.unit, *(units if len(units) == 1 and column.role in TIMES else ())]
        column.unit = next((unit for unit in stated if unit and unit.kind in kinds), None)
        if column.role == "speedup" and column.unit and column.unit.kind == "share":
            column.role = IGNORE if not all(re.match(r"[-+−–]|0?\W*$", cell) for cell in column.cells) else "speedup"
            column.unit = None
        is_bare_time = column.role == "ms_per_token" and not units and not column.unit
        if is_bare_time and 0 < max(column.sizes(), default=0) < _FASTEST_TOKEN_MS:
            column.unit = Unit("time", 1000, "s")

    def _in_flight(self, speed: Column, speeds: dict[int, float], baselines: list[int]) -> dict[int, float]:
        """Return each row's speed times the time of a token, where that is known. A baseline's ITL is such a time."""
        for time in (column for column in self.having("ms_per_token") if column.arm == speed.arm):
            return {
                row: speeds[row] * (time.value(row) or 0) / 1000 for row in speeds if cells.figures(time.cells[row])
            }
        for gap in (column for column in self if re.search(r"\bitl\b|inter token", column.heading.name)):
            seconds = (gap.heading.unit.scale if gap.heading.unit else 1) / 1000
            gaps = {row: figure for row in baselines if row in speeds for figure in cells.figures(gap.cells[row])}
            return {row: speeds[row] * min(figure.readings.values()) * seconds for row, figure in gaps.items()}
        return {}

    def settle_throughputs(self, loads: list[int | None], baselines: list[int]) -> None:
        """Tell the speeds of all requests together from those of one. `baselines` are the rows of plain decoding.

        A time for a token beside the speed shows which it is. Failing that, one request's speed falls as the load
        rises, and that of all does not. Failing that too, the heading decides.
        """
        levels, rates = [float(load or 1) for load in loads], self.having("request_rate")
        if rates and not any(loads):
            levels = [max(one[0].readings.values()) if (one := cells.figures(c)) else math.inf for c in rates[0].cells]
        for column in (column for column in self.having("tok_s") if not column.is_given):
            rows = [row for row, cell in enumerate(column.cells) if cells.figures(cell)]
            speeds = {row: speed for row in rows if column.role_at(row) == "tok_s" and (speed := column.value(row))}
            fastest: dict[float, float] = {}
            for row, speed in speeds.items():
                fastest[levels[row]] = max(fastest.get(levels[row], 0), speed)
            rise = fastest[max(fastest)] / fastest[min(fastest)] if fastest else 1
            is_named = (rates or max(levels) > 1) and _OF_ALL_REQUESTS.search(column.heading.name)
            is_total = rise > CLOSE or (rise > 1 / 1.1 and is_named)
            if in_flight := [n for row, n in self._in_flight(column, speeds, baselines).items() if loads[row] != 1]:
                is_total = max(in_flight) > 1.5
            column.role = "throughput" if is_total else "tok_s"
