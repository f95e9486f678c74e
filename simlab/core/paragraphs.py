"""Cuts a text file into prompts: one a line, one a paragraph, or one between each two rules.

- Lines of `---`: All that lies between two of them, blank lines included.
- No blank lines, or one after every line: Each line.
- Paragraphs whose lines plainly run on, as after a colon, within a sentence, or in code: Each paragraph. Fenced and
  indented code stays in its paragraph.
- Blank lines otherwise: Each line, with a note, if most lines stand alone or the blocks average over ten lines. Any
  other file could be read both ways, and is refused.
"""

import itertools
import re

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike, lines
from simlab.core.notes import notify
from simlab.core.records import is_filler

_Block = list[tuple[int, str]]  # These are adjacent lines with their numbers.

_RULE = "---"
_LIST_LINES = (
    10  # Where blocks are longer than this on average, they are sections of a list, unless their lines run on.
)
_OPEN_END = re.compile(r"[:,{(\[]$")


def _is_fence(line: str) -> bool:
    return line.startswith("```") and is_filler(line)


def _blocks(numbered: _Block) -> list[_Block]:
    """Cut at blank lines, except within fenced code and before an indented line."""
    blocks: list[_Block] = []
    blanks: _Block = []
    in_code = False
    for number, line in numbered:
        if not line:
            blanks.append((number, line))
            continue
        if blocks and (not blanks or in_code or line.startswith(("  ", "\t"))):
            blocks[-1] += [*blanks, (number, line)]
        else:
            blocks.append([(number, line)])
        blanks, in_code = [], in_code != _is_fence(line)
    return blocks


def _runs_on(block: _Block) -> bool:
    """Return whether a line plainly continues the one above it, as code, an item or the rest of a sentence."""
    texts = [line for _, line in block]
    return any(
        _is_fence(line)
        or (line.startswith(("  ", "\t", "- ", "* ")) and not above.startswith(line[:2]))
        or (_OPEN_END.search(above) and not _OPEN_END.search(line))
        or (above[:1].isupper() and above[-1].isalnum() and line[:1].islower())
        for above, line in itertools.pairwise(texts)
    )


def _are_paragraphs(blocks: list[_Block], path: PathLike) -> bool:
    longer = [block for block in blocks if len(block) > 1]
    if len(blocks) < 2 or not longer:
        return False
    running_on = sum(map(_runs_on, longer))
    is_long = sum(map(len, blocks)) > _LIST_LINES * len(blocks)
    if running_on > len(longer) / 2 or (running_on == len(longer) / 2 and not is_long):
        notify("prompts-as-paragraphs", f"{path} is read as one prompt a paragraph.", path, severity="info")
        return True
    fix = (
        f"Put a line of {_RULE} between prompts of several lines, or remove the blank lines to have one prompt a line."
    )
    if not is_long and (running_on or len(longer) > len(blocks) / 2):
        raise SimlabError(
            f"{path}, line {longer[0][1][0]}: this may be a new prompt, or go on from the line above. {fix}"
        )
    notify("prompts-as-lines", f"{path} is read as one prompt a line, though it has blank lines. {fix}", path)
    return False


def text_prompts(path: PathLike) -> list[tuple[int, str]]:
    """Return each prompt of a text file, with the number of its first line."""
    numbered = [(number, line.rstrip()) for number, line in lines(path, strict=True)]
    filled = [number for number, line in numbered if line]
    if len(filled) > 1 and _is_fence(numbered[filled[0] - 1][1]) and _is_fence(numbered[filled[-1] - 1][1]):
        numbered = numbered[filled[0] : filled[-1] - 1]  # The whole file was copied with its code fence.
    parts = itertools.groupby(numbered, lambda entry: entry[1] == _RULE)
    blocks = [[*part] for is_rule, part in parts if not is_rule]
    if sum(map(len, blocks)) < len(numbered):
        text = f"{path} is cut into prompts at its lines of {_RULE}, and nowhere else."
        notify("prompts-as-paragraphs", text, path, severity="info")
    elif not _are_paragraphs(blocks := _blocks(numbered), path):
        blocks = [[entry] for entry in numbered if not is_filler(entry[1].strip())]
    prompts = ((block[0][0], "\n".join(line for _, line in block).strip()) for block in blocks)
    return [(number, text) for number, text in prompts if text]
