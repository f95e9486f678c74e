"""docs/python.md is true to the code. After a signature changes, run this file as a script to write it there."""

import inspect
import operator
import re
import textwrap
from pathlib import Path

import pytest
import released

import simlab

PAGE = Path(__file__).parents[1] / "docs" / "python.md"
ENTRY = re.compile(r"^- \*\*`([\w.]+)`\*\*(`\([^`]*\)`)?((?:\n\n  .+(?:\n  .+)*)*)", re.MULTILINE)


@pytest.fixture(autouse=True)
def every_name_loads():
    pytest.importorskip("torch")


def named(name):
    return operator.attrgetter(name)(simlab)


def signature(name):
    """As one writes a call: without types, and without `self`."""
    found = inspect.signature(named(name))
    kept = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(kept)).replace("'", '"').replace("=<factory>", "=...")


def with_signatures(page):
    def written(entry):
        name, old, words = entry.groups()
        line = f"- **`{name}`**" + (f"`{signature(name)}`" if old or inspect.isroutine(named(name)) else "")
        return textwrap.fill(line, 120, subsequent_indent="  ", break_on_hyphens=False) + words

    return ENTRY.sub(written, page)


def test_every_public_name_is_shown_or_indexed_once():
    shown, _, index = PAGE.read_text().partition("## The other names")
    names, plots = (re.findall(r"`(\w+)`", part) for part in index.split("`simlab.plots`"))
    assert sorted([*(name for name, _, _ in ENTRY.findall(shown)), *names]) == sorted(dir(simlab))
    assert sorted(plots) == sorted(simlab.plots.__all__)
    for name in [*names, *(f"plots.{name}" for name in plots)]:  # The page sends readers to `help`.
        assert not callable(named(name)) or not (named(name).__doc__ or f"{name}(").startswith(f"{name}("), name


def test_every_signature_is_the_codes():
    assert PAGE.read_text() == with_signatures(PAGE.read_text()), f"Run `python {__file__}`."


def test_every_attribute_that_it_names_exists():
    for name, _, words in ENTRY.findall(PAGE.read_text()):
        for attribute in re.findall(r"`\.(\w+)`", words):
            cls = named(name)
            known = {*dir(cls), *released.members(cls), *inspect.get_annotations(cls)}
            assert attribute in known or f"self.{attribute}" in inspect.getsource(cls), (name, attribute)


if __name__ == "__main__":
    PAGE.write_text(with_signatures(PAGE.read_text()))
