"""Times settings on the engine."""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simlab.advice.tuning.setup import PLAIN, EngineSetup, journaled
from simlab.core.progress import progress_bar, while_time_allows
from simlab.engines.remote.process import OutOfTime
from simlab.recording.journal import Journal
from simlab.recording.plan import Item

TOO_SHORT = "The outputs are too short to time. Use other prompts, or a higher --max-new-tokens."
SURE_REPEATS = 3  # The median of this many repeats passes over one that a busy machine has spoilt.


class Measured(NamedTuple):
    speedup: float
    noise: float | None  # This is the speedup's relative standard error over the repeats, or None with one repeat.
    tok_s: float
    drafted: int
    accepted: int
    same_outputs: int  # This many requests gave the same tokens as the recording.
    prefill_ratio: float  # This is the time to read the prompts, over that under plain decoding.


class Stopwatch:
    """Times settings. Each run starts a new server, so that no cache or n-gram drafter has seen the prompts before."""

    def __init__(self, setup: EngineSetup, journal: Journal | None = None) -> None:
        self.setup, self.journal = setup, journal

    def compare(
        self,
        settings: Sequence[str],
        items: Sequence[Item],
        repeats: int,
        enough_s: float = math.inf,
        show: bool = False,
        in_doubt: Callable[[dict[str, Measured]], bool] = lambda measured: False,
    ) -> tuple[dict[str, Measured], int]:
        """Time each setting and plain decoding, in a new order for each repeat. Also return the number of repeats done.

        Only whole repeats count, so where the time runs out in the first, nothing is measured. While the
        figures are `in_doubt`, there are further repeats, up to `SURE_REPEATS`.
        """
        names, done = list(dict.fromkeys([PLAIN, *settings])), list[Any]()

        def one_repeat(turn: int) -> list[Any]:
            totals = {}
            for name in random.Random(turn).sample(names, len(names)):
                totals[name] = self.setup.totals(name, items)
                advance(turn < repeats)
            return [totals[name] for name in names]

        with progress_bar("Timing", repeats * len(names), show) as advance, contextlib.suppress(OutOfTime):
            for turn in while_time_allows(max(repeats, SURE_REPEATS), enough_s):
                if turn >= repeats and not in_doubt(_measured(names, np.array(done, float))):
                    break
                key = ["requests", names, [item.key for item in items], turn]
                done.append(journaled(self.journal, key, partial(one_repeat, turn)))
        return (_measured(names, np.array(done, float)) if done else {}), len(done)


def _measured(names: list[str], totals: np.ndarray) -> dict[str, Measured]:
    """Summarise the timings of each setting.

    `totals` is [repeats, settings, requests, figures]. The figures are those of `EngineSetup.totals`.
    """
    tokens, drafted, accepted, decode_ms, same, prompt_ms = np.moveaxis(totals, -1, 0)
    tokens = tokens - 1  # The first token comes with the prefill.
    token_ms = decode_ms.sum(2) / tokens.sum(2)
    # Each request counts at the median of its repeats, so that one slow spell of the machine does not. That is the
    # median of its time for a token, as a near-tie can give one repeat a longer text than another.
    usual_ms = np.ma.median(np.ma.divide(decode_ms, tokens), axis=0)
    mean_ms = np.ma.average(usual_ms, axis=1, weights=tokens.mean(0))
    prefill_ms = np.median(prompt_ms, axis=0).sum(1)
    each = token_ms[:, :1] / token_ms
    errors = each.std(0, ddof=1) / each.mean(0) / np.sqrt(len(each)) if len(each) > 1 else None
    return {
        name: Measured(
            float(mean_ms[0] / mean_ms[at]),
            None if errors is None else float(errors[at]),
            float(1000 / mean_ms[at]),
            round(drafted[0, at].sum()),
            round(accepted[0, at].sum()),
            int(same[0, at].sum()),
            float(prefill_ms[at] / prefill_ms[0]) if prefill_ms[0] else 1.0,
        )
        for at, name in enumerate(names)
    }
