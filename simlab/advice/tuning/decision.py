"""Chooses the flags from what was predicted and what was timed."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from simlab.advice.curve import rows_of
from simlab.advice.tuning.timing import SURE_REPEATS
from simlab.advice.verdicts import Answer, on_timings
from simlab.core.notes import Note
from simlab.simulation.choice import NEVER, Candidate, Verdict, choose

_LEAST_GAIN = 0.02  # A smaller gain is not worth a flag, however sure it is.
_ONE_RUN_NOISE = 0.05  # This is taken as the noise where one repeat cannot show it.
_FAR_OFF = 0.1  # A prediction has missed if the measurement differs from it by more than this share.
_CURVE_LOW_SHARE = 0.85  # A head's prediction is fitted to other prompts, on which it may do this much worse.


@dataclass
class Tuning(Answer):
    """The flags that `tune` chose, with the timings behind them.

    `predicted_speedup` and `measured_speedup` are for the same prompts, on which the settings were not chosen. Both are
    1 where the advice is not to speculate, and either is None where it could not be had. `timed` has a row for each
    setting that was to be timed, and `replayed` one for each that was replayed.
    """

    speculate: bool
    settings: str
    predicted_speedup: float | None
    measured_speedup: float | None
    expected_speedup: float  # This combines the two, over all the recorded prompts.
    reason: str
    command: str = ""
    timed: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    replayed: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    chosen_on: list[str] = field(default_factory=list)  # This and `timed_on` hold the prompts' ids.
    timed_on: list[str] = field(default_factory=list)
    repeats: int = 0
    seconds: float = 0.0
    notes: list[Note] = field(default_factory=list)
    report: Path | None = None
    verdict: Verdict = "loses"
    next_step: str | None = None  # Where the verdict is open, this command may close it.
    speedup_with_prefill: float = 1.0  # The choice rests on this, which is `expected_speedup` over whole requests.

    def to_dict(self) -> dict[str, Any]:
        timed = rows_of({str(name): values.to_numpy() for name, values in self.timed.items()})
        report = self.report and str(self.report)
        return super().to_dict() | {"timed": timed, "replayed": len(self.replayed), "report": report}


def with_expected(timed: pd.DataFrame, timed_share: float) -> pd.DataFrame:
    """Add each setting's speedup over all prompts: as timed on `timed_share` of the tokens, and estimated on the rest.

    The few timed prompts alone would favour whatever suits them. An estimate that the timing contradicts is scaled to
    agree with it. A setting with no estimate is taken to keep the ratio to the others that it had when timed.
    """
    measured, ratio = timed["measured_speedup"], timed["measured_speedup"] / timed["predicted_speedup"]
    rest = timed["estimate"] * ratio.where((ratio - 1).abs() > _FAR_OFF, 1)
    usual = (rest / measured).median()
    rest = rest.fillna(measured * (1 if pd.isna(usual) else usual))
    pooled = 1 / (timed_share / measured + (1 - timed_share) / rest)
    return timed.assign(expected_speedup=pooled.fillna(timed["estimate"]).mask(timed["settings"] == "", 1.0))


def unconfirmed(timed: pd.DataFrame) -> pd.Series:
    """Return which settings ran far outside their predictions' ranges, with no second repeat that agrees."""
    ratio = timed["measured_speedup"] / timed["predicted_speedup"]
    room = (1 + _FAR_OFF) / timed["low_share"].fillna(_CURVE_LOW_SHARE)
    return ((ratio > room) | (ratio < 1 / room)) & ~(timed["noise"] <= _ONE_RUN_NOISE)


def _known(value: Any) -> float | None:
    return None if pd.isna(value) else float(value)


def decide(
    timed: pd.DataFrame,
    replayed: pd.DataFrame,
    why: list[str],
    prefill_share: float = 0.0,
    off: str = "",
    repeats: int = SURE_REPEATS,
) -> Tuning:
    """Choose the setting that is expected to be fastest, if its gain is beyond the noise and it paid when it was timed.

    `why` explains a head's times. `prefill_share` is plain decoding's time to read the prompts, over that to decode.
    `off` is the engine's advice not to speculate. With too few `repeats`, an unconfirmed timing decides nothing.
    """

    def whole(speedups: pd.Series) -> pd.Series:
        return (1 + prefill_share) / (1 / speedups + prefill_share * timed["prefill_ratio"].fillna(1))

    timed = timed.assign(speedup_with_prefill=whole(timed["expected_speedup"]))
    rows = timed[timed["settings"] != ""].sort_values("speedup_with_prefill", ascending=False, kind="stable")
    margins = rows["noise"].fillna(_ONE_RUN_NOISE).clip(lower=_LEAST_GAIN)
    # A setting that was not timed has the range of its replay. The noise of decoding counts less in a whole request.
    shares = rows["low_share"].fillna(1).where(rows["measured_speedup"].isna(), 1)
    low, high = (whole(rows["expected_speedup"] * share)[rows.index] for share in (shares, (1 + margins) / shares))
    margins = (margins / (1 + prefill_share)).mask((rows["measured_speedup"] <= 1) | (rows["drafted"] == 0), NEVER)
    # Such a setting may be as fast as it was timed or predicted to be, but is not sure to pay.
    rows["in_doubt"] = unconfirmed(rows) & (repeats < SURE_REPEATS) & (rows["drafted"] != 0)
    low, margins = low.mask(rows["in_doubt"], low.clip(upper=1)), margins.mask(rows["in_doubt"], _LEAST_GAIN)
    high = high.mask(rows["in_doubt"], np.fmax(high, whole(rows["predicted_speedup"])[rows.index]))
    scores = zip(rows.index, rows["speedup_with_prefill"], low, high)
    choice = choose([Candidate(*score, margin=margin) for score, margin in zip(scores, margins)])
    best = rows.loc[choice.best.key]
    reason = on_timings(choice, best, replayed, why)
    if choice.pays:
        predicted, measured = _known(best["predicted_speedup"]), _known(best["measured_speedup"])
        result = Tuning(True, best["settings"], predicted, measured, float(best["expected_speedup"]), reason)
        result.speedup_with_prefill = choice.best.speedup
    else:
        result = Tuning(False, off, 1.0, 1.0, 1.0, reason)
    far_off = (rows["measured_speedup"] / rows["predicted_speedup"] - 1).abs() > _FAR_OFF
    notes = [
        Note(
            "prediction-missed",
            f"The setting '{row['kind']}' ran at {row['measured_speedup']:.2f}x, against "
            f"{row['predicted_speedup']:.2f}x predicted. Its text may have differed, the machine may have been busy, "
            "or the profile may not describe it." + " It is not advised until it is timed again." * row["in_doubt"],
            row["kind"],
        )
        for _, row in rows[far_off & rows["policy"].notna()].iterrows()
    ]
    timed = timed.drop(columns=["estimate", "low_share"])
    return replace(result, timed=timed, replayed=replayed, notes=notes, verdict=choice.verdict)
