"""The package as a whole: its layers, its public names and its installation."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter

import pytest
from conftest import AS_A_USER, ROOT

import simlab


def test_the_architecture_page_lists_the_packages_in_the_order_that_is_enforced():
    """`make lint` checks the imports themselves, with import-linter."""
    page = (ROOT / "docs" / "architecture.md").read_text().split("## The layout")[1].split("\n## ")[0]
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    packages = {path.parent.name for path in ROOT.glob("simlab/*/__init__.py")}
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == [x for x in contract["layers"][::-1] if x in packages]


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "simlab").rglob("*.py")]
    names = Counter(
        node.name.lstrip("_") for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_recording_without_torch_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; from simlab.__main__ import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "record", "--out", "t"], capture_output=True, text=True)
    assert result.returncode == 1 and "[record]" in result.stderr and "Traceback" not in result.stderr


def test_every_name_that_a_star_imports_loads_without_torch():
    subprocess.run([sys.executable, "-c", "import sys; sys.modules['torch'] = None; from simlab import *"], check=True)


def test_every_public_name_exists():
    pytest.importorskip("torch")
    assert all(getattr(simlab, name) is not None for name in dir(simlab))


@pytest.mark.slow
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", next(tmp_path.glob("*.whl"))], check=True
    )
    script = "import simlab.__main__ as m; assert '/site/' in m.__file__; m.main()"
    environment = AS_A_USER | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", script, "demo", "--out", "d"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    data = sorted(path.name for path in (tmp_path / "site" / "simlab" / "hardware" / "catalogue").glob("*.toml"))
    assert data == ["acceptance.toml", "devices.toml", "models.toml"]
    assert "--spec-draft-n-max 3" in result.stdout and "measured" in result.stdout, result.stderr
    assert (tmp_path / "d" / "sweep.png").exists() and (tmp_path / "d" / "index.html").stat().st_size < 10**7
