"""Find an engine's lines and JSON in pasted text, where they may be prefixed, quoted or mixed with prose."""

import ast
import contextlib
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike, lines
from simlab.core.limits import MAX_DOCUMENT_BYTES
from simlab.core.records import OnDamage, Record, number, parse_json, refuse

NUMBER = r"(-?\d[\d.,]{0,30}(?:[eE][-+]?\d{1,3})?)(?<![.,])(?!\d)"
WHOLE = r"(\d{1,15})\b"

_ENVELOPE_KEYS = ("log", "MESSAGE", "message", "msg")  # Docker, journald and JSON loggers use these keys.
_LIST_CONTINUES = re.compile(r"(^[^}]*\[|\},)\s*$")
_ENVELOPE = re.compile(rf'"(?:{"|".join(_ENVELOPE_KEYS)})"\s*:\s*"')
_USUAL_RATES = re.compile(r"(?:[01]\.[0-9]{3}(?:, |$))+")
_ZEROS = str.maketrans("123456789", "0" * 9)
_BLOCK_CHARS = 2**24
_KEPT_BLOCKS = 16  # A longer file is read anew for each search, so that it need not fit in memory.
_OWN_MESSAGE = re.compile(r"\w\.py:\d+\]")  # Python's loggers name the source of each message.
_PROSE = r"with|without|to|is|was|and|or|for|in|on|if|again|instead|using|command|process|--help"


class Line(NamedTuple):
    at: int
    text: str  # This is in lower case, with single spaces and without Markdown's emphasis.
    raw: str


def _unwrapped(path: PathLike) -> Iterator[tuple[int, str]]:
    """Yield each line, taken out of the JSON envelope in which a log collector may have put it."""
    for at, line in lines(path):
        if line.startswith("{") and _ENVELOPE.search(line) and '"timings":' not in line:
            with contextlib.suppress(SimlabError):
                fields = parse_json(line, "")
                text = next((fields[key] for key in _ENVELOPE_KEYS if isinstance(fields.get(key), str)), line)
                yield from ((at, part) for part in text.splitlines())
                continue
        yield at, line


def _plain(line: str) -> str:
    return " ".join(line.lower().replace("*", "").replace("`", "").split())


class _Block:
    """A stretch of a file. A log repeats a few forms of line with other figures, so each form is searched only once."""

    def __init__(self, numbered: list[tuple[int, str]]) -> None:
        self._numbered = numbered
        places = defaultdict(list)
        for place, (_, line) in enumerate(numbered):
            places[line.translate(_ZEROS)].append(place)
        self._forms = [(_plain(numbered[alike[0]][1]), alike) for alike in places.values()]

    def search(self, marks: Collection[str], fits: Callable[[str], object]) -> Iterator[Line]:
        found = (alike for text, alike in self._forms if any(map(text.__contains__, marks)) and fits(text))
        for place in sorted(itertools.chain.from_iterable(found)):
            at, line = self._numbered[place]
            yield Line(at, _plain(line), line)


def _blocks(path: PathLike) -> Iterator[_Block]:
    numbered: list[tuple[int, str]] = []
    continued: list[str] = []
    chars = 0
    for at, line in _unwrapped(path):
        if line.endswith("\\"):
            continued.append(line[:-1])
            continue
        if continued:
            line, continued = " ".join([*continued, line]), []
        numbered.append((at, line))
        if (chars := chars + len(line) + 100) > _BLOCK_CHARS:  # Even an empty line takes memory.
            yield _Block(numbered)
            numbered, chars = [], 0
    yield _Block(numbered)


_kept: ContextVar[tuple[PathLike, list[_Block]] | None] = ContextVar("kept", default=None)


@contextlib.contextmanager
def read_once(path: PathLike) -> Iterator[None]:
    """Let all the searches of this file within the `with` statement share one reading of it."""
    blocks = list(itertools.islice(_blocks(path), _KEPT_BLOCKS + 1))
    token = _kept.set((path, blocks) if len(blocks) <= _KEPT_BLOCKS else None)
    del blocks
    try:
        yield
    finally:
        _kept.reset(token)


def log_lines(path: PathLike, *marks: str, fits: Callable[[str], object] = bool) -> Iterator[Line]:
    """Yield the lines that hold one of the `marks`, which are lower-case words. A final backslash joins two lines.

    `fits` is a further test of a line's text. Neither it nor the marks may depend on the value of a digit.
    """
    kept = _kept.get()
    for block in kept[1] if kept and kept[0] == path else _blocks(path):
        yield from block.search(marks, fits)


def lines_in(text: str) -> Iterator[Line]:
    return (Line(at, _plain(line), line) for at, line in enumerate(text.splitlines(), 1))


def launches(text: str, command: str) -> bool:
    """Return whether a line runs a command, given as a pattern. A server's hints and prose only speak of one."""
    match = re.search(rf"(?:{command}) (?!(?:{_PROSE})[.,]?(?: |$))\S", text)
    return match is not None and not _OWN_MESSAGE.search(text, 0, match.start())


def stated(text: str, name: str) -> str | None:
    """Return a setting's value as a flag, a Python repr or JSON gives it. In the pattern `name`, _ also matches -."""
    pattern = rf"(?<![a-z_])(?:{name.replace('_', '[-_]')})\\?[\"']?(?:\s*[=:]\s*|\s+)\\?[\"']?([^\s,\"'\\)}}`]+)"
    match = re.search(pattern, text, re.IGNORECASE)
    return match[1] if match else None


def stated_count(text: str, name: str) -> int | None:
    match = re.fullmatch(r"(\d{1,4})[.;:]?", stated(text, name) or "")
    return int(match[1]) if match else None


def position_rates(text: str, where: str) -> tuple[float, ...]:
    """Return the rates in a list, whose commas may also mark decimals."""
    if _USUAL_RATES.fullmatch(text):
        return tuple(map(float, text.rstrip(", ").split(",")))
    cells = re.split(r", ?| " if "." in text else ",? ", text.strip(", "))
    return tuple(number(rate, "a per-position rate", where) for rate in cells if rate)


def labelled(path: PathLike, labels: Collection[str], *marks: str) -> list[tuple[int, str, str]]:
    """Return the number, label and value of each line that ends in 'label: figure'. `labels` are patterns.

    A word before a label makes it another label, as in 'Rejected draft tokens'. But if that word is the commonest on
    these lines and comes more than once, it is taken as the end of a log prefix.
    """
    pattern = re.compile(
        rf"(?:(?<![\w-])([a-z][a-z_-]*) |(?<![\w-]))({'|'.join(labels)}) ?[:=|] ?(-?\d[\d.,e+-]*)%?(?: ?\|)?$"
    )
    found = log_lines(path, *marks, fits=lambda text: pattern.search(text[-200:]))
    matches = [(line.at, match) for line in found if (match := pattern.search(line.text[-200:]))]
    commonest = Counter(match[1] for _, match in matches).most_common(1)
    prefix = commonest[0][0] if commonest and commonest[0][1] > 1 else None
    return [(at, match[2], match[3]) for at, match in matches if match[1] in (None, prefix)]


_Value = TypeVar("_Value")


def summaries(path: PathLike, entries: Iterable[tuple[int, str, _Value]]) -> list[tuple[str, dict[str, _Value]]]:
    """Gather labelled lines into summaries, each with its place. A new one begins where a label comes again."""
    found: list[tuple[str, dict[str, _Value]]] = []
    for at, label, value in entries:
        if not found or label in found[-1][1]:
            found.append((f"{path}, line {at}", {}))
        found[-1][1][label] = value
    return found


def sources(path: PathLike, places: list[str]) -> list[str]:
    """Name the results at these places of a file: by the file if there is one, and else by their lines or order."""
    if len(set(places)) < len(places):
        return [f"{path}, item {place}" for place in range(1, len(places) + 1)]
    return places if len(places) > 1 else [str(path)] * len(places)


_OPENING = re.compile(r"""\{\s*(?:["']|$)""")
_TOKEN = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|[{}]""")
_JSON_LINE = re.compile(r"""\s*(?:$|["'{}\[\],]|(?:-?\d[\d.eE+-]*|true|false|null|NaN)\s*(?:$|[,\]}]))""")


def _prefix(before: str, following: str) -> re.Pattern[str]:
    """Return a pattern for the log prefix that an object's first two lines share, apart from figures and spacing."""
    shapes = [re.sub(r"\d+", "0", " ".join(text[:400].split())) for text in (before, following)]
    shared = re.split("[{\"']", os.path.commonprefix(shapes))[0]
    return re.compile(r"\s*" + "".join({"0": r"\d+", " ": r"\s*"}.get(char) or re.escape(char) for char in shared))


def _braced(numbered: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yield each outermost {...} with its first line's number. An unclosed one ends at the first line of other text."""
    parts: list[str] = []
    depth = top = size = 0
    before, prefix = "", re.compile("")
    for at, line in numbered:
        if depth:
            if at == top + 1:
                prefix = _prefix(before, line)
            rest = line[match.end() :] if (match := prefix.match(line)) else line
            # In JSON Lines, a record that is cut short must not swallow the next.
            is_next_record = at == top + 1 and rest.startswith("{") and not _LIST_CONTINUES.search(parts[0])
            if _JSON_LINE.match(rest) and not is_next_record and size < MAX_DOCUMENT_BYTES:
                line = rest
            else:
                yield top, "\n".join(parts)
                depth = 0
        start = 0
        while depth or (opening := _OPENING.search(line, start)):
            if not depth:
                assert opening
                start, top, parts, size = opening.start(), at, [], 0
                before = line[: min(start, 400)]
            end = len(line)
            for token in _TOKEN.finditer(line, start):
                depth += {"{": 1, "}": -1}.get(token[0], 0)
                if not depth:
                    end = token.end()
                    break
            parts.append(line[start:end])
            size, start = size + end - start, end
            if depth:
                break
            yield top, "\n".join(parts)
    if depth:
        yield top, "\n".join(parts)


def nested_objects(value: Any, is_wanted: Callable[[dict[str, Any]], bool], depth: int = 5) -> Iterator[dict[str, Any]]:
    """Yield the outermost wanted objects, from within any lists and envelopes that a client has put around them."""
    if isinstance(value, dict) and is_wanted(value):
        yield value
    elif isinstance(value, dict | list) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested_objects(item, is_wanted, depth - 1)


def json_objects(path: PathLike, *keys: str, on_damage: OnDamage = refuse) -> Iterator[Record]:
    """Yield the outermost objects that hold one of the `keys` at any depth, written as JSON or as Python literals."""
    holds_key = re.compile(rf"""["'](?:{"|".join(keys)})["']\s*:""", re.IGNORECASE).search
    if not any(log_lines(path, *keys)):
        return
    for at, text in _braced(_unwrapped(path)):
        if holds_key(text):
            where = f"{path}, line {at}"
            fields: Any = None
            if re.match(r"\{\s*'", text):
                with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                    fields = ast.literal_eval(text)  # This reads literals only, and runs no code.
            try:
                fields = fields if isinstance(fields, dict) else parse_json(text, where)
            except SimlabError as error:
                on_damage(error)
            else:
                yield where, fields
