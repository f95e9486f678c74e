"""A first answer, with no model: a bundled recording is replayed, and set beside what a real server measured."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from simlab.core import bundled
from simlab.core.errors import public
from simlab.core.files import PathLike, guarded, read_text, write_bytes
from simlab.core.notes import announce
from simlab.hardware.profile import load_profile
from simlab.policies.traits import fixed_length
from simlab.reporting.answers import CaseAnswer
from simlab.reporting.build import report_folder, write_report
from simlab.reporting.cells import Cell, Table, number
from simlab.reporting.experiment import experiment_of
from simlab.reporting.figure_files import data_url
from simlab.reporting.page import Check
from simlab.simulation.sweeps.as_timed import as_server_times, flags_label
from simlab.simulation.sweeps.results import write_csv
from simlab.traces import load_trace

# One run of `simlab tune` made this trace, this profile and the measurements. traces/README.md has its command.
TRACE = "smollm2-1.7b-135m-gguf"
HARDWARE = "cpu-llamacpp-native-smollm2-1.7b"
POLICIES = ("static:k=1..12", "llamacpp:max=2/3/7,p_min=0.05..0.95..0.15")  # These are what llama.cpp can run.
_SETUP = "SmolLM2-1.7B with a 135M drafter, under llama.cpp on two CPU cores"
_HEADINGS = {
    "predicted_speedup": ("Predicted", ".2f"),
    "measured_speedup": ("Measured", ".2f"),
    "noise": ("Noise", ".1%"),
    "error": ("Error", "+.1%"),
}


def predicted_and_measured(run: dict[str, Any]) -> pd.DataFrame:
    """Return a row for each setting that `tune` timed, with its prediction replayed on the timed prompts.

    One setting may have been timed twice, as the engine's defaults too. Its row then pools the two measurements.
    """
    trace = load_trace(TRACE).select(lambda request: request["id"] in run["timed_on"])
    profile, rows = load_profile(HARDWARE), []
    with_flags = pd.DataFrame(run["timed"]).query("settings != ''")
    for (drafter, policy), same in with_flags.groupby(["drafter", "policy"], sort=False):
        predicted, timed = as_server_times(trace, profile, [drafter], [policy]).iloc[0], same.iloc[0]
        name, *others = (flags_label(row.kind, row.settings) for row in same.itertuples())
        measured = same["measured_speedup"].mean()
        rows.append(
            {
                "setting": " ".join([name, *(f"({other})" for other in others)]),
                "predicted_speedup": predicted["speedup"],
            }
            | {"measured_speedup": measured, "noise": np.linalg.norm(same["noise"]) / len(same)}
            | {"error": predicted["speedup"] / measured - 1}
            | {f"predicted_{key}": int(predicted[key]) for key in ("drafted", "accepted")}
            | {f"measured_{key}": timed[key] for key in ("drafted", "accepted")}
            | {key: timed[key] for key in ("drafter", "policy", "settings")}
        )
    return pd.DataFrame(rows)


def _as_llamacpp(answer: CaseAnswer) -> str:
    length = fixed_length(answer.best.setting)
    return answer.best.setting.spec if length is None else f"llamacpp:max={length},min=0,p_min=0"


def _beside(answer: CaseAnswer, rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return the rows with the answer's own first, and what they say of it."""
    spec = _as_llamacpp(answer)
    rows = rows.sort_values("policy", key=lambda specs: specs != spec, kind="stable", ignore_index=True)
    own, top = rows.iloc[0], rows.loc[rows["measured_speedup"].idxmax()]
    if own["policy"] != spec:
        return rows, "A real llama-server ran these other settings."
    text = (
        f"A real llama-server ran that setting, the first row here, on some of the prompts. It measured "
        f"{own['measured_speedup']:.2f}x where replay predicts {own['predicted_speedup']:.2f}x."
    )
    if top.name != own.name:
        is_real = np.log(top["measured_speedup"] / own["measured_speedup"]) > 2 * np.hypot(top["noise"], own["noise"])
        text += f" Row {int(str(top.name)) + 1} measured more, {'beyond' if is_real else 'but within'} noise."
    return rows, text


def _notes(run: dict[str, Any]) -> list[str]:
    return [
        f"The measurements are stored from one run, on {len(run['timed_on'])} prompts in {run['repeats']} repeats, "
        "which is a small sample. Noise is their standard error, and error is the prediction's. Both speedups leave "
        "out the prompt and the first token, as the server's clock does."
    ]


def _table(rows: pd.DataFrame) -> Table:
    cells = [
        [Cell(row["setting"]), *(number(row[key], pattern) for key, (_, pattern) in _HEADINGS.items())]
        for row in rows.to_dict("records")
    ]
    head = ["Setting", *(heading for heading, _ in _HEADINGS.values())]
    return Table("measured", f"Speedup over plain decoding: {_SETUP}.", head, cells, rows)


def _sweep(answer: CaseAnswer) -> pd.DataFrame:
    return answer.best.case.comparison.sweep.query("role != 'bound'")


@public
@guarded()
def demo(out: PathLike) -> pd.DataFrame:
    """Write sweep.csv, sweep.png, measured.csv, measured.png and a report into `out`, and return the sweep.

    Its `attrs["answer"]` is the report's answer. `attrs["measured"]` holds the predictions beside a real server's
    measurements: `caption`, `finding`, the answer's `flags`, `rows` and `notes`.
    """
    folder = report_folder(out, demo=True)
    run = json.loads(read_text(bundled.traces()[TRACE].with_suffix(".tune.json")))
    measured: dict[str, Any] = {}

    def check(scratch: Path, answer: CaseAnswer) -> Check:
        from simlab.reporting import plots
        from simlab.reporting.plots.style import as_bytes

        (rows, finding), table = _beside(answer, predicted_and_measured(run)), _sweep(answer)
        sample = f"{len(run['timed_on'])} held-out prompts, {run['repeats']} repeats. Whiskers are one standard error."
        picture = as_bytes(plots.measured_figure(rows, _SETUP, sample), "png", dpi=200)
        write_csv(table, scratch / "sweep.csv")
        plots.save(plots.sweep_figure(table), scratch / "sweep.png")
        write_csv(rows, scratch / "measured.csv")
        write_bytes(scratch / "measured.png", picture)
        checked = Check(finding, _table(rows), data_url(picture), _notes(run))
        measured.update(
            caption=checked.table.caption, finding=finding, rows=rows.to_dict("records"), notes=checked.notes
        )
        measured["flags"] = rows["settings"][0] if rows["policy"][0] == _as_llamacpp(answer) else ""
        return checked

    experiment = experiment_of(TRACE, folder.path, {"hardware": HARDWARE, "policies": POLICIES, "title": "simlab demo"})
    written = write_report(experiment, folder, check=check)
    table = _sweep(answer := written.answers[0])
    notes = announce(note for note in written.notes if note.code != "oracle")  # Only the page shows the oracle.
    table.attrs = {"notes": notes, "answer": f"The demo is of {_SETUP}. {answer.finding}", "measured": measured}
    return table
