"""Read a plain table with one row a round, in CSV, Excel, JSON Lines or Parquet. docs/recording.md describes it."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simlab.core.columns import IGNORE, ColumnReading, check_given, describe, heading_key, notify_readings
from simlab.core.errors import SimlabError
from simlab.core.notes import notify
from simlab.core.quantities import whole_figure
from simlab.core.records import (
    OnDamage,
    Record,
    any_records,
    begins_as_json,
    count,
    counts,
    field_name,
    find_header,
    is_parquet,
    is_workbook,
)
from simlab.engines.importing.entry import LoggedRequest, run_of
from simlab.traces.forms.rounds import Counts, check_confidence, round_counts

ROLES = ("id", "group", "round", "drafted", "accepted", "tokens", "draft", "target", "passes", "confidence", IGNORE)
_NAMES = {role: role for role in ROLES[:-1]}
_NAMES |= {"request": "id", "request_id": "id", "question_id": "id", "prompt_id": "id", "category": "group"}
_NAMES |= {"draft_proposal": "draft", "draft_proposals": "draft", "target_argmax": "target", "target_tokens": "target"}
# A heading that is none of those names suggests the first role whose words it has. Its values must then agree.
_NO_COUNT = re.compile(r"rate|ratio|%|total|cum|mean|avg|prob|time|model|reject|max|(?:^|_)(?:ms|s|us|sec)(?:_|$)")
_SUGGESTED = {
    "confidence": re.compile(r"conf|(?:draft|token)_probs?$"),
    "accepted": re.compile(r"accept(?!ance(?!_?len))|(?:^|_)(?:acc|matched|matches|correct|hits)(?:_|$)"),
    "tokens": re.compile(r"commit|emit|produced|(?:new|gen\w*|out\w*)_?tok|tokens_(?:out|gen)"),
    "passes": re.compile(r"passes"),
    "drafted": re.compile(r"draft|propos|spec|guess|lookahead|^(?:k|gamma|γ)$"),
    "round": re.compile(r"^(?:round|step|iter(?:ation)?|cycle)_?(?:id|idx|index|no|num|number)?$"),
}
_SUGGESTED_IN_TURN = (
    "drafted",
    "accepted",
    "tokens",
    "passes",
    "round",
    "confidence",
)  # Each may rest on earlier ones.
_REQUEST_COLUMN = re.compile(
    r"(req(uest)?|prompt|question|query|problem|task|sample|example|seq(uence)?|conv(ersation)?|session|doc|item|case)"
    r"_?(id|uid|idx|index|no|num|number|name)?|(q|r|s|u|uu)id"
)
_ROUND_COLUMN = re.compile(r"round|step|iter|time|date|token|text|draft|accept|reject|bonus|(?:^|_)ms(?:_|$)")
_GAP = re.compile(r",?[\s;|]+")
_NUMBERS = ("drafted", "accepted", "passes", "tokens", "round")
_SAMPLE_ROWS = 5000  # The roles are judged on this many rows.


def _suggested(key: str) -> str | None:
    name = field_name(key)
    roles = (role for role, words in _SUGGESTED.items() if words.search(name))
    return _NAMES.get(name) or next(
        (role for role in roles if role == "confidence" or not _NO_COUNT.search(name)), None
    )


def _items(value: Any, length: int | None = None) -> list[Any]:
    """Return the items of a list, or of a cell such as [1, 2] or 1 2. Commas mark decimals if that gives `length`."""
    if isinstance(value, list):
        return value
    text = str(value).strip().strip("[]()")
    between_commas = text.replace(",", " ").replace(";", " ").replace("|", " ").split()
    if length is None or "," not in text.replace(", ", " "):
        return between_commas
    between_spaces = list(filter(None, _GAP.split(text)))
    return between_spaces if len(between_spaces) == length else between_commas


def _probability(item: Any, where: str) -> float:
    """Parse a probability. A comma in it marks decimals, since no probability has thousands."""
    if type(item) is float and 0 <= item <= 1:
        return item
    figure = whole_figure(item, "confidence", where)
    scale = 100 if figure.unit and figure.unit.kind == "share" else 1
    return figure.value("," if "," in figure.text else ".", "confidence", where) / scale


def _round(fields: dict[str, Any], where: str) -> tuple[dict[str, Any], Counts]:
    """Return the round in the open form, and its counts."""
    logged: dict[str, Any] = {}
    for name in _NUMBERS:
        if name in fields and fields[name] not in (None, ""):
            logged[name] = len(fields[name]) if type(fields[name]) is list else count(fields[name], name, where)
    if "accepted" not in logged and logged.get("tokens") and "target" not in fields:
        logged["accepted"] = logged["tokens"] - 1
    if "drafted" not in logged and fields.get("draft") is not None and "target" not in fields:
        logged["drafted"] = len(_items(fields["draft"]))
    if fields.get("target") not in (None, "") and fields.get("draft") is not None:
        for name in ("draft", "target"):
            logged[name] = counts(_items(fields[name]), name, where)
    tally = round_counts(logged, where)
    if fields.get("confidence") not in (None, ""):
        logged["confidence"] = [_probability(item, where) for item in _items(fields["confidence"], tally[0])]
        check_confidence(logged["confidence"], tally[0], where)
    return logged, tally


def _size(value: Any) -> int | None:
    """Return a cell's count, where a list counts as its length. Return None if it holds anything else."""
    try:
        return len(value) if type(value) is list else count(value or 0, "", "")
    except SimlabError:
        return None


def _count_columns(sample: list[dict[str, Any]], keys: list[str]) -> dict[str, list[int]]:
    """Return those of these columns that hold counts in most rows. Rows with a damaged count are left out."""
    columns = {key: [_size(row.get(key)) for row in sample] for key in keys}
    columns = {key: sizes for key, sizes in columns.items() if 2 * sizes.count(None) < len(sizes)}
    sound = [row for row in zip(*columns.values()) if None not in row]
    return {key: [row[place] for row in sound] for place, key in enumerate(columns)}


def _length_role(path: Path, key: str, sizes: dict[str, list[int]], drafted: list[int]) -> str:
    """Return 'tokens' for an accepted length that counts the target's own token, and otherwise 'accepted'."""
    own, emitted = sizes[key], [sizes[other] for other in sizes if _suggested(other) == "tokens"]
    if 0 in own or [size + 1 for size in own] in emitted:
        return "accepted"
    if own in emitted or any(size > most for size, most in zip(own, drafted)):
        return "tokens"
    raise SimlabError(
        f"{path}: '{key}' may or may not count the target's own token. Give --column tokens={key} if it does, and "
        f"--column accepted={key} if not."
    )


def _with_guesses(path: Path, roles: dict[str, str], sample: list[dict[str, Any]], keys: list[str]) -> dict[str, str]:
    """Return the columns' roles, with those that a heading suggests and its values bear out."""
    columns = {role: key for key, role in roles.items()}
    sizes = _count_columns(sample, [key for key in keys if key in roles or _suggested(key)])
    for role in _SUGGESTED_IN_TURN if not {"draft", "target"} <= columns.keys() else _SUGGESTED_IN_TURN[2:]:
        drafted, accepted = (sizes.get(columns.get(name, ""), []) for name in ("drafted", "accepted"))
        fitting = [key for key in keys if key not in roles and _suggested(key) == role and role not in columns]
        if role == "confidence":  # It has a figure for each drafted token.
            rows = list(zip(sample, drafted))
            fitting = [key for key in fitting if rows and all(len(_items(r.get(key) or [], n)) == n for r, n in rows)]
        else:
            fitting = [key for key in fitting if key in sizes]
        if role == "tokens":
            fitting = [key for key in fitting if all(1 <= size <= most + 1 for size, most in zip(sizes[key], accepted))]
        if role in ("drafted", "accepted") and len({tuple(sizes[key]) for key in fitting}) > 1:
            names = f"'{fitting[0]}' and '{fitting[1]}'"
            raise SimlabError(f"{path}: {names} could each be {role}. Give --column {role}=HEADING.")
        for key in fitting[:1]:
            role = _length_role(path, key, sizes, drafted) if role == "accepted" and "len" in key.lower() else role
            if columns.setdefault(role, key) == key:
                roles = roles | {key: role}
    return roles


def _id_column(path: Path, rows: Iterator[Record], roles: Mapping[str, str]) -> str | None:
    """Return the column that names the request, or None if the table is one request. Refuse an ambiguous table."""
    firsts: dict[str, Any] = {}
    varying: dict[str, None] = {}
    for _, fields in rows:
        varying |= {key: None for key, value in fields.items() if firsts.setdefault(key, value) != value}
    others = {field_name(key): key for key in varying if key not in roles and not _ROUND_COLUMN.search(field_name(key))}
    named = [key for name, key in others.items() if _REQUEST_COLUMN.fullmatch(name)]
    if len(named) == 1:
        return named[0]
    is_number = {key: re.fullmatch(r"[-+.,\de]*", str(firsts[key]).strip()) for key in others.values()}
    if likely := named or [key for name, key in others.items() if name.endswith(("id", "idx")) or not is_number[key]]:
        raise SimlabError(
            f"{path} has no column 'id', but has {' and '.join(map(repr, likely[:3]))}. Rename the column that names "
            "the request to 'id', or give --column id=HEADING. If all rows are of one request, give --column "
            "ignore=HEADING."
        )
    for key in list(others.values())[:1]:
        text = f"{path} has no column 'id', so it is one request. If '{key}' names requests, give --column id={key}."
        notify("no-id-column", text, path)
    return None


def _request(name: str, rows: list[Record], has_every_round: bool) -> dict[str, Any]:
    where, first = rows[0]
    if "\ufffd" in name:
        raise SimlabError(f"{where}: the id is not UTF-8 text, or is damaged. Save the file as UTF-8.")
    if name.lower() in ("", "total", "totals", "sum", "mean", "average"):
        raise SimlabError(f"{where}: the id '{name}' names no request. Give each row its id; remove totals.")
    rounds = [_round(fields, place) for place, fields in rows]
    order = [item.pop("round", index) for index, (item, _) in enumerate(rounds)]
    if len(set(order)) < len(order):
        raise SimlabError(f"{where}: request '{name}' has a round twice. Give each request its own 'id'.")
    if has_every_round and max(order) - min(order) >= len(order):
        raise SimlabError(f"{where}: request '{name}' skips a round, so its positions are not known.")
    rounds = [rounds[index] for index in sorted(range(len(order)), key=order.__getitem__)]
    output: list[int] = []
    known = {"output": output}
    for item, (*_, tokens) in rounds:
        if len(item.get("target", ())) < tokens:
            known = {}
            break
        output += item["target"][:tokens]
    group = str(first.get("group") or "").strip() or None
    return {"id": name, "group": group, **known, "rounds": [item for item, _ in rounds]}


@dataclass
class RoundTables:
    """The reader of such tables. `given` has the role that the user gives to a heading, by its key."""

    given: Mapping[str, str] = field(default_factory=dict)

    def _is_header(self, names: list[str]) -> bool:
        roles = {self.given.get(heading_key(name)) or _suggested(name) for name in names if len(name) < 100}
        if any(re.search(r"[:=]_*\d", name) for name in names):  # This is a line of a log.
            return False
        has_counts = roles & {"drafted", "draft"} and roles & {"accepted", "tokens", "target"}
        return bool(has_counts or (len(names) > 1 and self.given.keys() & set(map(heading_key, names))))

    def matches(self, path: Path, head: str) -> bool:
        if is_parquet(path):
            return self._is_header(head.split(","))
        if begins_as_json(head):
            keys = re.findall(r'"([^"\\]{1,99})"\s*:', head)
            return bool({"drafted", "accepted", "draft"} & set(map(field_name, keys))) or self._is_header(keys[:100])
        return ("\0" not in head or is_workbook(path)) and find_header(path, self._is_header) is not None

    def _records(self, path: Path, on_damage: OnDamage = lambda error: None) -> Iterator[Record]:
        return any_records(path, self._is_header, on_damage)

    def _roles(self, path: Path) -> dict[str, str]:
        """Return the role of each column that has one, and say how they were read."""
        sample = [fields for _, fields in itertools.islice(self._records(path), _SAMPLE_ROWS)]
        keys = list(dict.fromkeys(key for fields in sample for key in fields))
        check_given(self.given, keys)
        roles = {key: self.given[heading_key(key)] for key in keys if heading_key(key) in self.given}
        usual = {key: _NAMES.get(field_name(key)) for key in keys if key not in roles}
        roles |= {key: role for key, role in usual.items() if role and role not in roles.values()}
        for fields in sample:
            times = Counter(roles[key] for key in fields if roles.get(key, IGNORE) != IGNORE)
            if alike := [key for key in fields if times[roles.get(key, "")] > 1]:
                raise SimlabError(f"{path}: the columns {' and '.join(alike)} mean the same. Choose one with --column.")
        roles = _with_guesses(path, roles, sample, keys)
        if "id" not in roles.values() and (key := _id_column(path, self._records(path), roles)):
            roles[key] = "id"
        readings = [ColumnReading(str(path), key, roles.get(key, IGNORE)) for key in keys]
        found = set(roles.values())
        if sample and not (found & {"drafted", "draft"} and found & {"accepted", "tokens", "target"}):
            raise SimlabError(
                f"{describe(readings)[0]} A round needs the counts drafted and accepted, or the lists draft and "
                "target. Name their columns with --column drafted=HEADING and --column accepted=HEADING."
            )
        notify_readings(readings)
        later = {role: role for role in ("group", "passes", "tokens", "confidence") if role not in {*found, *keys}}
        return later | {key: role for key, role in roles.items() if role != IGNORE}  # A later row may add a field.

    def read(self, path: Path, on_damage: OnDamage) -> Iterator[LoggedRequest]:
        roles, run = self._roles(path), run_of(path)
        ids = [key for key, role in roles.items() if role == "id"]
        # A column of steps may count all the requests' rounds together.
        has_every_round = any(field_name(key).startswith("round") for key, role in roles.items() if role == "round")

        def name_of(fields: dict[str, Any]) -> str:
            name = next((fields[key] for key in ids if key in fields), None) if ids else 1
            return "" if name is None else str(name).strip()

        # Requests may be interleaved, so a first pass counts each one's rows, and the second holds only the open ones.
        sizes = Counter(name_of(fields) for _, fields in self._records(path))
        waiting: dict[str, list[Record]] = defaultdict(list)
        for where, fields in self._records(path, on_damage):
            rows = waiting[name := name_of(fields)]
            rows.append((where, {roles[key]: value for key, value in fields.items() if key in roles}))
            if len(rows) == sizes[name]:
                try:
                    request = _request(name, waiting.pop(name), has_every_round)
                except SimlabError as error:
                    on_damage(error)
                else:
                    yield LoggedRequest(run, {"kind": "rounds", "origin": "a table"}, rows[0][0], request)
