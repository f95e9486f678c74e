"""Find the tables in a file, and give each as a header over rows of cells, whatever its layout.

A table may be CSV, Markdown, LaTeX, columns lined up with spaces, a sheet of a workbook, or rows of JSON or Parquet.
"""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from simlab.core.columns import heading_key
from simlab.core.errors import SimlabError
from simlab.core.files import PathLike, head
from simlab.core.limits import MAX_TABLE_ROWS
from simlab.core.quantities import find_unit, unambiguous
from simlab.core.records import begins_as_json, is_parquet, json_records, parquet_records, table_lines
from simlab.engines.sweep_tables import cells
from simlab.engines.sweep_tables.headings import heading

_SEPARATORS = ("|", "\t", ";", ",", "，", "  ", " ")
_LONGEST_CELL, _LONGEST_HEADER, _LONGEST_NAME = 1000, 2000, 60
_MOST_COLUMNS = 200
_CELL_LINES, _HEADER_LINES = 10, 5
_SENTENCE = re.compile(r"= +\(?\d+\.\d|: +\(?\d|\d[.:]\d\d[.:]\d\d|[{}]")  # This marks a log line or JSON.
_RULE = re.compile(r"[-=+:|\s─━═┼┬┴├┤┌┐└┘┏┓┡┩╇┳╞╡╪]*[-=─━═]{2}[^\w]*|(?:\| ?:?-:? ?)+\|?")
_TEX_RULE = re.compile(r"\\(?:hline|(?:top|mid|bottom)rule|addlinespace|(?:cmidrule|cline)(?:\(\w*\))?\{[^{}]*\})")
_TEX_SYMBOLS = {"times": "×", "pm": "±", "tau": "τ", "gamma": "γ", "mu": "µ", "sim": "~", "approx": "~"}


@dataclass
class CellGrid:
    at: int
    title: str  # This is the last line of text above the table.
    headings: list[str]
    separator: str = ""
    rows: list[tuple[str, list[str]]] = field(default_factory=list)  # Each has its place in the file, and its cells.
    fault: str = ""  # This says why the table cannot be read. It matters only if the table is a sweep.

    def add(self, where: str, row: list[str]) -> None:
        width = len(self.headings)
        if len(self.rows) == MAX_TABLE_ROWS:
            self.fault = self.fault or too_many_rows(where)
            return
        if any(row[width:]) or (2 < len(row) < width and self.separator.startswith(" ")):
            fixes = {",": "Quote a cell that holds a comma, or write decimals with a point."}
            fix = fixes.get(self.separator, "") if row[width:] else "Write - in an empty cell."
            self.fault = self.fault or f"{where}: {len(row)} cells under a header of {width}. {fix}".strip()
        self.rows.append((where, (row + [""] * width)[:width]))


def too_many_rows(where: str) -> str:
    return (
        f"{where}: a file's tables may have up to the limit of {MAX_TABLE_ROWS:,} rows. Give one row for each setting, "
        "with the mean of its repeats."
    )


def _plain_text(cell: str) -> str:
    """Return a cell without Markdown's or HTML's emphasis, or the mark with which a spreadsheet keeps it as text."""
    text = unicodedata.normalize("NFKC", cell[:_LONGEST_CELL]).strip().strip("_")
    return " ".join(re.sub(r"[*`\0\u200b\ufeff]|</?[a-zA-Z]{1,8} ?/?>|^'(?=\d)", " ", text).split())


def _from_latex(line: str) -> str:
    """Return a row of a LaTeX table as one of Markdown."""
    line = re.sub(r"(?<!\\)%.*|\\\\.*", "", _TEX_RULE.sub("", line))
    line = re.sub(
        r"\\multicolumn\{(\d\d?)\}\{[^{}]*\}([^&]*)", lambda match: match[2] + "&" * (int(match[1]) - 1), line
    )
    line = re.sub(r"\\(?:multirow\{[^{}]*\}|(?:cell|row|text)color(?:\[\w*\])?|cite\w?)\{[^{}]*\}", "", line)
    line = re.sub(r"\\([a-zA-Z]+)", lambda match: _TEX_SYMBOLS.get(match[1], ""), line.replace("~", " "))
    row = re.split(r"(?<!\\)&", re.sub(r"\\[,; ]", " ", line))
    return "|" + "|".join(re.sub(r"[{}$|\\]", "", cell) for cell in row) + "|"


def _whole_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Yield each line without Markdown's quote marks, joined to the next lines where a quoted cell continues there."""
    held: list[tuple[int, str]] = []
    in_latex = False
    for at, written in table_lines(path):
        line = written.replace("│", "|").replace("┃", "|").replace("\xa0", " ").lstrip("> ")
        if "\\" in line or in_latex:
            in_latex = "\\begin{tabular" in line or (in_latex and "\\end{tabular" not in line)
            if "&" in line and (in_latex or "\\\\" in line):
                line = _from_latex(line[:_LONGEST_HEADER])
            elif in_latex or line.startswith("\\"):
                line = "".join(re.findall(r"\\caption\{([^{}]*)", line[:200])) or ("--" if "\\end" not in line else "")
        is_odd = line.count('"') % 2
        if held and is_odd:
            yield held[0][0], " ".join([*(text for _, text in held), line])
            held = []
        elif held or (is_odd and re.search('(?:^|[,;\t])"[^"]*$', line[-_LONGEST_HEADER:])):
            held.append((at, line))
            if len(held) > _CELL_LINES:
                yield from held
                held = []
        else:
            yield at, line
    yield from held


def _split(line: str, separator: str) -> list[str]:
    row: list[str] = []
    if separator == "|":
        row = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
    elif separator.startswith(" "):
        row = re.split(rf"\s{{{len(separator)},}}", line.strip())
    else:
        with contextlib.suppress(csv.Error):
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [_plain_text(cell) for cell in row[: _MOST_COLUMNS + 1]]


def _has_figures(row: list[str]) -> bool:
    return any(re.match(r"[~≈+]?\.?\d", cell) and cells.figures(cell) for cell in row)


def _known(row: list[str], given: Collection[str]) -> int:
    """Count the cells that read as headings."""
    return sum(bool(heading(cell).roles) or heading_key(cell) in given for cell in row)


def _weight(headings: list[str], given: Collection[str]) -> int:
    """Count the cells of a header that read as headings, or as the settings that run along its top."""
    return _known(headings, given) + sum(cells.setting(cell).k is not None for cell in headings[1:] if cell)


def _header(line: str, given: Collection[str]) -> tuple[str, list[str]] | None:
    """Return the separator and the cells of a line that may be a header."""
    if len(line) > _LONGEST_HEADER or _SENTENCE.search(line):
        return None
    found: list[tuple[str, list[str]]] = []
    for separator in (separator for separator in _SEPARATORS if separator in line):
        row = _split(line.removeprefix("#"), separator)
        if not 2 <= len(row) <= _MOST_COLUMNS or (separator != "|" and max(map(len, row)) > _LONGEST_NAME):
            continue
        if separator == " ":
            found += [(separator, row)] if not found and _known(row, given) == len(row) else []
        elif not _has_figures(row) or _known(row[:1], given):  # Settings or loads may run along the top.
            found.append((separator, row))
    return max(found, key=lambda one: _known(one[1], given), default=None)


def _continues_header(upper: list[str], lower: list[str]) -> bool:
    """Return whether a row has the units of the headings above it, or the parts of headings that span several."""
    filled = [cell.lower() for cell in lower if cell]
    if not filled or _has_figures(lower) or len(upper) > len(lower) or not any(upper[1:]):
        return False
    repeated = [cell for cell in filled if filled.count(cell) > 1 and not cells.is_empty(cell)]
    if any(heading(cell).is_measure or cell.startswith(("base", "vanilla", "plain")) for cell in repeated):
        return True
    return all(cell[0] in "([" or (find_unit(cell) or "...")[1:] == (0, len(cell)) for cell in filled)


def _joined(upper: list[str], lower: list[str]) -> list[str]:
    upper = upper + [""] * (len(lower) - len(upper))
    spanning = cells.filled(upper)
    return [f"{above} {below}".strip() if below else own for above, below, own in zip(spanning, lower, upper)]


def _is_row(row: list[str], grid: CellGrid, after_break: bool, given: Collection[str]) -> bool:
    """Return whether these cells are a row of the table. A remark or an empty line may have interrupted it."""
    is_whole, has_figures = len(row) == len(grid.headings), _has_figures(row)
    if after_break:
        is_delimited = not grid.separator.startswith(" ") or sum(bool(cells.figures(cell)) for cell in row) > 1
        return is_whole and has_figures and is_delimited and row[0] != grid.headings[0]
    if not has_figures and _known(row, given) >= (2 if grid.rows else _weight(grid.headings, given)):
        return False  # This reads more like a header.
    if grid.separator == "|" or is_whole:
        return len(row) > 1
    return len(row) > 1 and has_figures and not any(len(cell.split()) > 4 for cell in row)


def _text_grids(path: PathLike, given: Collection[str]) -> Iterator[CellGrid]:
    grid, above, ended, is_sweep = CellGrid(0, "", [], "\n"), "", True, False
    for at, line in _whole_lines(path):
        if ended and ": " in line and "|" not in line and line.count(grid.separator) + 1 != len(grid.headings):
            above = line  # Nearly every line of a long log ends here.
            continue
        if not ended and (_RULE.fullmatch(line[:200]) or (grid.separator in ",;\t" and not line.strip(",;\t "))):
            continue
        row = _split(line, grid.separator) if grid.separator in line else []
        if not ended and row == grid.headings:
            continue  # Files that were joined repeat their header.
        if not ended and not grid.rows and at < grid.at + _HEADER_LINES and _continues_header(grid.headings, row):
            grid.headings = _joined(grid.headings, row)
            is_sweep = _weight(grid.headings, given) > 1
        elif (
            row
            and _is_row(row, grid, ended, given)
            and (is_sweep or not _is_sweep_header(line, given, len(grid.headings)))
        ):
            grid.add(f"{path}, line {at}", row)
            above, ended = "", False
            if is_sweep and grid.fault and len(grid.rows) == MAX_TABLE_ROWS:
                break
        elif (header := _header(line, given)) and (header[0] == "|" or not is_sweep or _weight(header[1], given) > 1):
            yield from [grid] if grid.rows else ()
            title = _plain_text(above[:200]).strip("#:,; ")[:60]
            grid, above, ended = CellGrid(at, title, header[1], header[0]), line, False
            is_sweep = _weight(grid.headings, given) > 1
        else:
            above, ended = line if line.strip("`~-=+ ") else above, True
    yield from [grid] if grid.rows else ()


def _is_sweep_header(line: str, given: Collection[str], width: int) -> bool:
    """Return whether a line begins a sweep, under a line of this width that may have been only a title."""
    _, row = _header(line, given) or ("", [])
    return _weight(row, given) > 1 and not (_has_figures(row) and len(row) == width)


def _cell_text(value: Any) -> str:
    if isinstance(value, list):
        return " / ".join(map(_cell_text, value[:100]))
    return "" if value is None else unambiguous(value) if isinstance(value, float) else _plain_text(str(value))


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record with the fields of the objects in it, such as its 'config' and its 'metrics'."""
    flat = {key: value for key, value in record.items() if not isinstance(value, dict)}
    for outer, inner in record.items():
        for key, value in inner.items() if isinstance(inner, dict) else ():
            is_named = key in flat or heading(outer).is_measure or cells.setting(outer)[:3] != (None, None, None)
            flat[f"{outer} {key}" if is_named else key] = None if isinstance(value, dict) else value
    return flat


def _rows_within(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of one object: a list among its fields, its lists as columns, or its objects by their names."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    if tables := [value for value in lists.values() if all(isinstance(item, dict) for item in value)]:
        return max(tables, key=len)
    if len(lists) > 1 and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row)) for row in zip(*lists.values())]
    named = [{"name": key} | value for key, value in document.items() if isinstance(value, dict)]
    return named if len(named) == len(document) else [document]


def _record_grid(path: PathLike) -> CellGrid | None:
    reader = parquet_records if is_parquet(path) else json_records
    try:
        records = list(itertools.islice(reader(path), MAX_TABLE_ROWS + 1))
    except SimlabError:
        return None  # This may be a log that only begins as JSON.
    if len(records) == 1:
        rows = _rows_within(records[0][1])[: MAX_TABLE_ROWS + 1]
        records = [(f"{path}, item {number}", row) for number, row in enumerate(rows, 1)]
    flat = [(where, _flat(record)) for where, record in records]
    keys = list(dict.fromkeys(key for _, record in flat for key in record))[:_MOST_COLUMNS]
    grid = CellGrid(0, "", [_plain_text(key) for key in keys])
    for where, record in flat:
        grid.add(where, [_cell_text(record.get(key)) for key in keys])
    return grid


def _upright(grid: CellGrid, path: PathLike) -> CellGrid:
    """Return the grid with a row for each run, which turns it if its measures are named down its side."""
    side = [row[0] for _, row in grid.rows]
    along_top = any(heading(title).is_measure and not cells.figures(title) for title in grid.headings[1:])
    if along_top or len(side) > _MOST_COLUMNS or not any(heading(cell).is_measure for cell in side):
        return grid
    turned = CellGrid(grid.at, grid.title, [grid.headings[0], *side], grid.separator, fault=grid.fault)
    for place, top in list(enumerate(grid.headings))[1:]:
        turned.add(f"{path}, line {grid.at}, column {place + 1}", [top, *(row[place] for _, row in grid.rows)])
    return turned


def find_grids(path: PathLike, given: Collection[str] = (), records: bool = True) -> Iterator[CellGrid]:
    """Yield each table. `given` has the keys of the headings that the user names. `records` allows JSON and Parquet."""
    if is_parquet(path) or begins_as_json(head(path, 4096)):
        if not records:
            return
        if grid := _record_grid(path):
            yield from [grid] if grid.rows and grid.headings else ()
            return
    yield from (_upright(grid, path) for grid in _text_grids(path, given))
