"""Figures that are drawn in other processes."""

import subprocess
import sys

import matplotlib
import pandas as pd
import pytest
from conftest import A6000, LIVE

import simlab
from simlab.reporting import figure_files
from simlab.reporting.figure_files import PDF, PNG, FigurePool, Planned, drawn_files, plot

pytestmark = pytest.mark.slow
RUNS = Planned("runs", "", pd.DataFrame({"length": [1, 2, 5], "runs": [9, 4, 1]}), plot("easy_runs"))


def test_a_worker_draws_the_same_bytes_and_passes_on_notes_and_errors(monkeypatch):
    monkeypatch.setattr(figure_files, "core_count", lambda: 2)
    rounds = pd.DataFrame({"id": "\U00013000", "position": [0, 1], "easy": [1, 0], "rate": 0.5})
    with matplotlib.rc_context({"axes.facecolor": "yellow"}), FigurePool((PDF, PNG), many=False) as pool:
        expected, here = drawn_files(RUNS, (PDF, PNG)), []
        monkeypatch.setattr(
            figure_files, "drawn_files", lambda planned, _: here.append(planned.name) or drawn_files(planned)
        )
        for planned in (RUNS, RUNS._replace(data=rounds, draw=plot("along_request"))):
            pool.add(planned)
        pool.add(RUNS._replace(name="wrong", draw=plot("wins")))
        finished = pool.finished()
        assert next(finished) == expected
        with pytest.warns(simlab.SimlabWarning, match="No installed font"):
            next(finished)
        with pytest.raises(simlab.SimlabError, match="no win_over_ar"):
            next(finished)
    assert here == ["wrong"]


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/true", ""])
def test_figures_are_drawn_where_no_worker_starts(write, python):
    script = f"""import sys
sys.executable = {python!r}
import pandas as pd
from simlab.reporting import figure_files as files
files.core_count = lambda: 2
with files.FigurePool((".png",), many=True) as pool:
    pool.add(files.Planned("runs", "", pd.DataFrame({{"length": [1], "runs": [9]}}), files.plot("easy_runs")))
    assert next(pool.finished())[".png"].startswith(b"\\x89PNG")
"""
    subprocess.run([sys.executable, write("script.py", script)], check=True, timeout=120)


def test_a_script_with_no_main_guard_runs_once_and_leaves_matplotlib_to_the_worker(write):
    script = f"""import sys, simlab
from simlab.reporting import figure_files
open("ran", "a").write("once")
figure_files.core_count = lambda: 2
simlab.report({str(LIVE)!r}, "r", hardware={A6000!r}, policies="static")
assert "matplotlib" not in sys.modules
"""
    path = write("script.py", script)
    subprocess.run([sys.executable, path], cwd=path.parent, check=True, timeout=120)
    assert (path.parent / "ran").read_text() == "once" and list(path.parent.glob("r/*/figures/methods-1col.pdf"))
