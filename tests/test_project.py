"""The package as a whole: its layers, its public names and its installation."""

import ast
import re
import subprocess
import sys

import pytest
from conftest import AS_A_USER, ROOT

import simlab

# Each part imports only from those before it in the table of docs/architecture.md.
LAYOUT = (ROOT / "docs" / "architecture.md").read_text().split("## The layout")[1].split("\n## ")[0]
LAYERS = [name for row in re.findall(r"^\| (`.*?) \|", LAYOUT, re.MULTILINE) for name in re.findall(r"\w+", row)]
WITH_TORCH = {"models", "recording", "live"}


def test_the_table_of_layers_names_every_part():
    parts = {path.relative_to(ROOT / "simlab").parts[0].removesuffix(".py") for path in ROOT.glob("simlab/**/*.py")}
    assert sorted(LAYERS) == sorted(parts - {"__init__"})


def test_imports_point_one_way():
    for path in (path for path in (ROOT / "simlab").rglob("*.py") if path != ROOT / "simlab" / "__init__.py"):
        layer = path.relative_to(ROOT / "simlab").parts[0].removesuffix(".py")
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)):
            for name in (
                f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                for alias in node.names
            ):
                top, other, *_ = [*name.split("."), ""]
                assert top not in ("torch", "transformers") or layer in WITH_TORCH, (path, name)
                assert top != "simlab" or other not in LAYERS[LAYERS.index(layer) + 1 :], (path, name)


def test_recording_without_torch_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; from simlab.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "record", "--out", "t"], capture_output=True, text=True)
    assert result.returncode == 1 and "[record]" in result.stderr and "Traceback" not in result.stderr


def test_every_public_name_exists():
    pytest.importorskip("torch")
    assert all(getattr(simlab, name) is not None for name in dir(simlab))


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", next(tmp_path.glob("*.whl"))], check=True
    )
    script = "import simlab.cli; assert '/site/' in simlab.cli.__file__; simlab.cli.main()"
    environment = AS_A_USER | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", script, "demo", "--out", "d"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert "Best dynamic" in result.stdout and "measured" in result.stdout, result.stderr
    assert (tmp_path / "d" / "sweep.png").exists() and (tmp_path / "d" / "index.html").stat().st_size < 10**7
