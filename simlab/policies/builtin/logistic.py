"""Logistic regression on a drafted token's signals, for the fitted policies."""

import math
from typing import Any

import numpy as np

from simlab.core.compiling import jitable
from simlab.core.errors import Unanswerable

WEIGHTS = (0.0,) * 6  # There is an intercept, and a weight for each feature.
_EDGE = 1e-6  # This keeps the logarithms finite.
_RIDGE = 1.0


@jitable(_nrt=False)
def chance(weights: Any, confidence: float, entropy: float, top10_mass: float, length: int) -> float:
    score = weights[0] + weights[1] * math.log(confidence + _EDGE) + weights[2] * math.log(abs(1 - confidence) + _EDGE)
    score += weights[3] * entropy + weights[4] * top10_mass + weights[5] * math.log(length)
    return 1 / (1 + math.exp(min(-score, 700.0)))


def features(tokens: Any) -> np.ndarray:
    """Return the features that `chance` weighs, for each row of a table of drafted tokens."""
    confidence = tokens["confidence"].to_numpy()
    logs = np.log([confidence + _EDGE, np.abs(1 - confidence) + _EDGE])
    log_length = np.log(tokens["length"])
    columns = [np.ones(len(tokens)), *logs, tokens["entropy"], tokens["top10_mass"], log_length]
    return np.array(columns).T  # Each column lies together in memory, which makes the fit twice as fast.


def fit_weights(tokens: Any, outcome: Any) -> np.ndarray:
    """Return the weights that best predict `outcome`, by Newton's method. A small ridge keeps them finite."""
    if not len(tokens):
        raise Unanswerable("There are no drafted tokens to fit a policy to.")
    x, y, weights = features(tokens), np.asarray(outcome, float), np.array(WEIGHTS)
    for _ in range(50):
        predicted = 0.5 + 0.5 * np.tanh(0.5 * (x @ weights))
        curvature = (x.T * (predicted * (1 - predicted))) @ x + _RIDGE * np.eye(len(weights))
        step = np.linalg.solve(curvature, x.T @ (y - predicted) - _RIDGE * weights)
        weights += step / max(1, np.abs(step).max())  # A long step may overshoot.
        if np.abs(step).max() < 1e-8:
            break
    return weights.round(6)  # Rounded weights are the same on every machine, and fit in a spec.
