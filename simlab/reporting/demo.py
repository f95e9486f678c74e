"""A first answer, with no model: a bundled recording is replayed, and set beside what a real server measured."""

import json
from typing import Any

import pandas as pd

from simlab.core import bundled
from simlab.core.errors import public
from simlab.core.files import PathLike, atomic, guarded, read_text
from simlab.hardware.profile import load_profile
from simlab.reporting import plots
from simlab.reporting.build import report_folder, writing_report
from simlab.reporting.cells import Cell, Table, number
from simlab.reporting.experiment import experiment_of
from simlab.reporting.figure_files import data_url
from simlab.reporting.page import Check
from simlab.reporting.plots.style import as_bytes
from simlab.simulation.sweeps.as_timed import as_server_times, flags_label
from simlab.simulation.sweeps.results import write_csv
from simlab.simulation.sweeps.sweep import sweep
from simlab.traces import load_trace

# One run of `simlab tune` made this trace, this profile and the measurements. traces/README.md has its command.
TRACE = "smollm2-1.7b-135m-gguf"
HARDWARE = "cpu-llamacpp-native-smollm2-1.7b"
POLICIES = (
    "static:k=1..12",
    "llamacpp:max=2/3/7,p_min=0.05..0.95..0.15",
    "confidence:threshold=0.1..0.9..0.2,max=2/3/7",
    "heuristic:start=2,max=2/3/7",
)
_SETUP = "SmolLM2-1.7B with a 135M drafter, under llama.cpp on two CPU cores"
_HEADINGS = {
    "predicted_speedup": ("Predicted", ".2f"),
    "measured_speedup": ("Measured", ".2f"),
    "noise": ("Noise", ".1%"),
    "error": ("Error", "+.1%"),
}


def predicted_and_measured(run: dict[str, Any]) -> pd.DataFrame:
    """Return a row for each setting that `tune` timed, with its prediction replayed on the timed prompts."""
    trace = load_trace(TRACE).select(lambda request: request["id"] in run["timed_on"])
    profile, rows = load_profile(HARDWARE), []
    for timed in (timed for timed in run["timed"] if timed["settings"]):  # Plain decoding has no flags.
        predicted = as_server_times(trace, profile, [timed["drafter"]], [timed["policy"]]).iloc[0]
        rows.append(
            {"setting": flags_label(timed["kind"], timed["settings"]), "predicted_speedup": predicted["speedup"]}
            | {key: timed[key] for key in ("measured_speedup", "noise")}
            | {"error": predicted["speedup"] / timed["measured_speedup"] - 1}
            | {f"predicted_{key}": int(predicted[key]) for key in ("drafted", "accepted")}
            | {f"measured_{key}": timed[key] for key in ("drafted", "accepted")}
            | {key: timed[key] for key in ("drafter", "policy", "settings")}
        )
    return pd.DataFrame(rows)


def _notes(run: dict[str, Any], rows: pd.DataFrame) -> list[str]:
    notes = [
        f"The predictions were replayed just now. The measurements are stored from one run of llama-server, on "
        f"{len(run['timed_on'])} prompts that ask for an edit, in {run['repeats']} repeats. The settings were chosen "
        f"on {len(run['chosen_on'])} other prompts.",
        "That is a small sample. Noise is the standard error of the repeats, and error is how far the prediction lies "
        "from the measurement. Both speedups leave out the prompt and the first token, as the server's clock does.",
    ]
    for _, same in rows.groupby(["drafter", "policy"], sort=False):
        if len(same) > 1:
            names = " and ".join(f'"{name}"' for name in same["setting"])
            notes.append(f"{names} are the same setting, so the gap between their measurements is all noise.")
    return notes


def _table(rows: pd.DataFrame) -> Table:
    cells = [
        [Cell(row["setting"]), *(number(row[key], pattern) for key, (_, pattern) in _HEADINGS.items())]
        for row in rows.to_dict("records")
    ]
    head = ["Setting", *(heading for heading, _ in _HEADINGS.values())]
    return Table("measured", f"Speedup over plain decoding: {_SETUP}.", head, cells, rows)


@public
@guarded()
def demo(out: PathLike) -> pd.DataFrame:
    """Write sweep.csv, sweep.png, measured.csv, measured.png and a report into `out`, and return the sweep.

    Its `attrs["measured"]` holds the predictions beside a real server's measurements: `caption`, `rows` and `notes`.
    """
    folder = report_folder(out, demo=True)
    run = json.loads(read_text(bundled.traces()[TRACE].with_suffix(".tune.json")))
    rows = predicted_and_measured(run)
    sample = f"{len(run['timed_on'])} held-out prompts, {run['repeats']} repeats. Whiskers are one standard error."
    picture = as_bytes(plots.measured_figure(rows, _SETUP, sample), "png", dpi=200)
    check = Check(_table(rows), data_url(picture), _notes(run, rows))
    experiment = experiment_of(TRACE, folder.path, {"hardware": HARDWARE, "policies": POLICIES, "title": "simlab demo"})
    with writing_report(experiment, folder, check=check) as scratch:
        write_csv(table := sweep(TRACE, POLICIES, HARDWARE), scratch / "sweep.csv")
        plots.save(plots.sweep_figure(table), scratch / "sweep.png")
        write_csv(rows, scratch / "measured.csv")
        with atomic(scratch / "measured.png") as file:
            file.write_bytes(picture)
    table.attrs["measured"] = {"caption": check.table.caption, "rows": rows.to_dict("records"), "notes": check.notes}
    return table
