"""The docs and the notebooks: their links lead somewhere, and their commands run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import AS_A_USER, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_SIMLAB = AS_A_USER | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_docs_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), ROOT / "traces" / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(page)):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page.name, file, anchor)


def test_the_source_and_the_notebooks_name_only_pages_that_exist():
    paths = [*ROOT.glob("simlab/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    named = {name for path in paths for name in re.findall(r"docs/([\w-]+\.md)", path.read_text())}
    assert named - {page.name for page in PAGES} == {"gguf.md"}  # That one is ggml's.


def check_shown(shown, printed, code):
    """Each line that the page shows was printed, in that order. Lines may be left out, and ... stands for any text."""
    rest = " ".join(printed.split())
    for piece in filter(None, (" ".join(piece.split()) for piece in re.split(r"\n|\.\.\.", shown))):
        assert piece in rest, f"The page shows\n{piece}\nbut\n{code}\nprints\n{printed}"
        rest = rest.partition(piece)[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("^```(sh|python)", page.read_text(), re.M)], ids=lambda page: page.stem
)
def test_the_docs_examples_print_what_they_show(page, tmp_path):
    """Every sh and python block runs, but those that install or call make. A block whose first line is a comment with a
    file's name is written to that file. A text block that follows a block at once is what that one prints."""
    pytest.importorskip("torch")
    (tmp_path / "traces").symlink_to(ROOT / "traces")
    ran = 0
    for language, code, shown in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\S+\.\w+)\n", code):
            (tmp_path / named[1]).write_text(code)
        elif language in ("sh", "python") and not re.search(r"^(make|pip|python3? -m venv) ", code, re.MULTILINE):
            command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            result = subprocess.run(command, cwd=tmp_path, env=WITH_SIMLAB, text=True, **merged)
            assert result.returncode == 0, (code, result.stdout)
            check_shown(shown, result.stdout, code)
            ran += 1
    assert ran


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run(path, tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute(env=WITH_SIMLAB)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
