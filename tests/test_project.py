"""The package as a whole: its layers, its start-up, its installation, and its docs' commands."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

import simlab

# Each part imports only from those before it.
LAYERS = [
    "errors", "registry", "limits", "options", "compiling", "files", "records", "bundled", "progress", "prompts", "tokens", "traces", "policies",
    "drafters", "replaying", "engines", "importing", "hardware", "schedules", "sweeps", "statistics", "serving", "advice", "plots", "reporting",
    "logs", "analysis",
    "models", "recording", "live", "tuning", "cli", "__main__",
]  # fmt: skip
WITH_TORCH = {"models", "recording", "live"}
PAGES_THAT_RUN = "quick-start advice logs tune engines hardware importing metrics learning python drafters load"
WITH_SIMLAB = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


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
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", script, "demo", "--out", "d"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert "Best dynamic" in result.stdout and "measured" in result.stdout, result.stderr
    assert (tmp_path / "d" / "sweep.png").exists() and (tmp_path / "d" / "index.html").stat().st_size < 10**7


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_docs_links_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "traces" / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(page)):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page.name, file, anchor)


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES_THAT_RUN.split())])
def test_the_docs_commands_run(page, tmp_path):
    """Every sh block but those that install or call make, which is what runs this test. A block whose first line is a
    comment with a file name is written to that file."""
    pytest.importorskip("torch")
    for folder in ("traces", "tests"):  # the quick start records the tests' tiny head
        (tmp_path / folder).symlink_to(ROOT / folder)
    ran = 0
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE):
        if named := re.match(r"# (\S+\.\w+)\n", code):
            (tmp_path / named[1]).write_text(code)
        elif language in ("sh", "python") and not re.search(r"^(make|pip|python3? -m venv) ", code, re.MULTILINE):
            command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            result = subprocess.run(command, cwd=tmp_path, env=WITH_SIMLAB, capture_output=True, text=True)
            assert result.returncode == 0, (code, result.stderr)
            ran += 1
    assert ran


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run(path, tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute(env=WITH_SIMLAB)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
