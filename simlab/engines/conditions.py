"""The conditions of a run: everything but its setting that its speed depends on. Unlike runs are never averaged."""

import re
from collections.abc import Sequence

from simlab.core.quantities import CLOSE
from simlab.engines.run import Run
from simlab.hardware.profile import short_name

CONCURRENCY, REQUEST_RATE = "concurrency", "request rate"
PROMPT_TOKENS, OUTPUT_TOKENS = "prompt tokens", "output tokens"
UNLIMITED = "unlimited"  # This is the request rate of a benchmark that sends each request as soon as it may.

Stated = dict[str, str]  # Each condition that a run states has its value, under its name.


def _key(name: str, value: str) -> str:
    """Return what two spellings of a value share. A model may be named with its owner or its folder, or without."""
    value = short_name(value) if name == "model" else value
    return re.sub(r"(?<=\w)[\s_-]+", " ", value.casefold().rstrip("."))


def stated_conditions(runs: Sequence[Run]) -> list[Stated]:
    """Return each run's conditions, with one text for values that agree.

    Measured lengths agree if they are close. Outputs have more room than prompts, as each run writes its own.
    """
    spellings: dict[tuple[str, str], str] = {}
    lengths: dict[str, list[float]] = {}
    for name, value in dict.fromkeys(item for run in runs for item in run.conditions):
        if name in (PROMPT_TOKENS, OUTPUT_TOKENS) and isinstance(value, str) and value.isdecimal():
            lengths.setdefault(name, []).append(float(value))

    def text(name: str, value: str | float) -> str:
        if isinstance(value, str):
            return spellings.setdefault((name, _key(name, value)), value)
        seen, factor = lengths.setdefault(name, []), CLOSE**2 if name == OUTPUT_TOKENS else CLOSE
        if not (near := [length for length in seen if length / factor <= value <= length * factor]):
            seen.append(value)
        return f"{min(near or [value], key=lambda length: abs(length - value)):.0f}"

    def of(run: Run) -> Stated:
        load = None if "load" in run.assumed else run.concurrency
        fields = {"group": run.group, "model": run.model, "engine": run.engine, CONCURRENCY: load and str(load)}
        return {name: text(name, value) for name, value in (fields | dict(run.conditions)).items() if value}

    return [of(run) for run in runs]


def difference(one: Stated, other: Stated) -> str | None:
    """Return the name of a condition that both runs state, and in which they differ."""
    return next((name for name, value in one.items() if other.get(name, value) != value), None)


def unlike(one: Run, other: Run, name: str, values: tuple[Stated, Stated]) -> str:
    return (
        f"{one.source} and {other.source} cannot be compared: their {name} is {values[0][name]} and {values[1][name]}."
    )


def request_rate(run: Run) -> str | None:
    """Return the rate at which requests were sent whether or not the server kept up, if there was one."""
    rate = dict(run.conditions).get(REQUEST_RATE, UNLIMITED)
    return None if rate == UNLIMITED else str(rate)
