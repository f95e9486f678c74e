"""Find the columns that state a table's conditions, so that rows which differ in one are never taken for repeats."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from simlab.core.columns import IGNORE
from simlab.engines.conditions import OUTPUT_TOKENS, PROMPT_TOKENS, REQUEST_RATE, UNLIMITED
from simlab.engines.run import Run
from simlab.engines.sweep_tables import cells
from simlab.engines.sweep_tables.columns import Column, TableColumns


class RowRun(NamedTuple):
    row: int
    run: Run
    workload: str  # This is set where a table has a column of speeds for each workload.


def _label(column: Column, entry: RowRun) -> str:
    """Return what a cell says beyond the run's setting, with one spelling for each number."""
    cell = column.cells[entry.row]
    figures, setting = cells.figures(cell), cells.setting(cell)
    if column.role == "request_rate" and re.match(r"inf|∞|max", cell.lower()):
        return UNLIMITED
    if len(figures) == 1 and not figures[0].rest and (not figures[0].unit or column.role == "request_rate"):
        is_length = column.heading.condition in (PROMPT_TOKENS, OUTPUT_TOKENS)
        value = max(figures[0].readings.values()) if is_length else figures[0].value(column.mark or ".", "", "")
        return "" if column.role == "setting" else f"{value:.12g}"
    if column.role == "setting" or (setting.method and column.role == "condition"):
        return setting.rest
    return "" if cells.is_empty(cell) or cell.lower() in ("baseline", "all", "any") else cell


def _measured(labels: list[str]) -> list[str | float]:
    """Return lengths that were measured as floats, so that close ones agree."""
    return [float(label) if re.fullmatch(r"[1-9]\d{0,14}(\.\d+)?", label) else label for label in labels]


def _recurs(labels: list[str], entries: list[RowRun]) -> bool:
    """Return whether most rows have a value that another setting has too."""
    settings = defaultdict(set)
    for label, entry in zip(labels, entries):
        settings[label.casefold()].add(entry.run.setting)
    stated = [label.casefold() for label in labels if label]
    return 2 * sum(len(settings[label]) > 1 for label in stated) >= max(len(stated), 1)


def with_conditions(entries: list[RowRun], columns: TableColumns, lengths: Column | None, title: str) -> list[Run]:
    """Return the runs, each with its group and conditions. `lengths` is the column of settings, if there is one.

    A column that simlab does not know is a condition if rows of one setting differ in it, and its values recur across
    settings. In a table of one setting nothing can recur, so there any text that differs is a condition.
    """
    stated: dict[str, list[str | float]] = {}

    def state(name: str, values: Sequence[str | float], other_name: str) -> None:
        if any(values):
            stated[other_name if name in stated else name] = list(values)

    def tells_apart(labels: list[str]) -> bool:
        seen = defaultdict(set)
        for at, (entry, label) in enumerate(zip(entries, labels)):
            known = (str(values[at]).casefold() for values in stated.values())
            seen[entry.run.setting, entry.run.concurrency, entry.run.engine, *known].add(label.casefold())
        return any(len(labels) > 1 for labels in seen.values())

    for column in columns.having("group", "request_rate", "condition"):
        labels = [_label(column, entry) for entry in entries]
        name = {"group": "group", "request_rate": REQUEST_RATE}.get(column.role) or column.heading.condition
        is_measured = name == PROMPT_TOKENS and not column.is_given and not _recurs(labels, entries)
        state(name or column.title, _measured(labels) if is_measured else labels, column.title)
    state("group", [entry.workload for entry in entries], "workload")
    state("group", [title] * len(entries), "table")
    is_one_setting = len({entry.run.setting for entry in entries}) == 1
    for column in columns.having("setting", "engine", ""):
        labels = [_label(column, entry) for entry in entries]
        if not tells_apart(labels):
            continue
        is_text = not column.figures
        if _recurs(labels, entries) or (is_one_setting and is_text):
            column.role = column.role or "condition"
        elif column is lengths:  # Its other words are settings that simlab does not know, so a baseline has none.
            labels = [label if entry.run.speculates else "" for label, entry in zip(labels, entries)]
        else:
            continue
        zeros = {entry.run.speculates for label, entry in zip(labels, entries) if label == "0"}
        if zeros == {False}:  # Only baselines have 0, so this is an option of the drafter's.
            labels = ["" if label == "0" else label for label in labels]
        labels = [label or "-" * entry.run.speculates for label, entry in zip(labels, entries)]
        name = column.heading.condition or column.title or "label"
        state(name, _measured(labels) if name == OUTPUT_TOKENS else labels, column.title)

    named = (column for column in columns if column.heading.condition == OUTPUT_TOKENS and column.role != IGNORE)
    outputs = next(itertools.chain(columns.having("output_tokens"), named), None)
    runs = []
    for at, entry in enumerate(entries):
        own = {name: values[at] for name, values in stated.items() if values[at]}
        tokens = _label(outputs, entry) if outputs else ""
        run = replace(entry.run, group=str(own.pop("group", "")) or None, conditions=tuple(own.items()))
        if outputs and run.latency_ms and re.fullmatch(r"\d{1,15}(\.\d+)?", tokens):
            run, outputs.role = replace(run, output_tokens=float(tokens)), outputs.role or "output_tokens"
        runs.append(run)
    return runs
