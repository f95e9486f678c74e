"""The roles that a user gives to a table's columns with --column, and the account of how each column was read."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from simlab.core.errors import SimlabError, one_of, suggest
from simlab.core.notes import notify

Columns = str | Iterable[str] | Mapping[str, str]  # These are texts ROLE=HEADING, or each role's heading.
IGNORE = "ignore"
CORRECTING = " --column ROLE=HEADING corrects that."


class ColumnReading(NamedTuple):
    """How one column was read. Its `role` is one that --column takes, and `detail` has its unit or its setting."""

    source: str
    heading: str
    role: str
    detail: str = ""

    def __str__(self) -> str:
        return f"'{self.heading}' as {self.role}" + (f" ({self.detail})" if self.detail else "")


def heading_key(heading: str) -> str:
    """Return a heading without the differences of case, spacing and emphasis that a user would not type."""
    return re.sub(r"[\s_*`-]+", " ", unicodedata.normalize("NFKC", heading).casefold()).strip()


def listed_columns(columns: Columns | None) -> list[str]:
    """Return the user's columns as --column takes them."""
    if isinstance(columns, Mapping):
        return [f"{role}={heading}" for role, heading in columns.items()]
    return [columns] if isinstance(columns, str) else list(columns or ())


def given_roles(columns: Columns | None, roles: Iterable[str]) -> dict[str, str]:
    """Return the role that the user gives to each heading, by the heading's key."""
    given: dict[str, str] = {}
    for text in listed_columns(columns):
        role, _, heading = text.partition("=")
        if not heading.strip():
            raise SimlabError(f"--column takes ROLE=HEADING, but is '{text}'. The roles are {', '.join(roles)}.")
        role = one_of("role", heading_key(role).replace(" ", "_"), roles)
        if given.setdefault(heading_key(heading), role) != role:
            raise SimlabError(f"--column gives two roles to '{heading}'.")
    return given


def check_given(given: Iterable[str], headings: Iterable[str]) -> None:
    """Refuse a heading that the user gave a role to, and that no table has."""
    known = {heading_key(heading): heading for heading in headings}
    for key in (key for key in given if key not in known):
        help_text = suggest(key, known.values()) if known else "No table was read."
        raise SimlabError(f"--column names the heading '{key}', which no table has. {help_text}")


def describe(readings: Iterable[ColumnReading]) -> list[str]:
    """Return a sentence for each file, on how its columns were read."""
    by_source: dict[str, list[ColumnReading]] = {}
    for reading in dict.fromkeys(readings):
        by_source.setdefault(reading.source, []).append(reading)
    sentences = []
    for source, own in by_source.items():
        used = ", ".join(str(reading) for reading in own if reading.role != IGNORE) or "no column"
        passed = ", ".join(f"'{reading.heading}'" for reading in own if reading.role == IGNORE)
        sentences.append(f"In {source}, simlab read {used}." + (f" It passed over {passed}." if passed else ""))
    return sentences


def notify_readings(readings: Iterable[ColumnReading]) -> None:
    """Say how the columns were read, unless every heading is its role's own name."""
    readings = list(readings)
    if any(heading_key(reading.heading) != heading_key(reading.role) for reading in readings):
        for sentence in describe(readings):
            notify("columns", sentence + CORRECTING, severity="info")
