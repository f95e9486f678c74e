"""Tunes an engine: records, profiles, replays, and then times the best few settings on other prompts."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from simlab.advice.tuning.decision import Tuning, decide, unconfirmed, with_expected
from simlab.advice.tuning.launched import LaunchedSetup
from simlab.advice.tuning.llamacpp import LlamaCppSetup
from simlab.advice.tuning.search import replayed
from simlab.advice.tuning.setup import PLAIN, EngineSetup, Finalist, Source
from simlab.advice.tuning.stages import Stages, file_names
from simlab.advice.tuning.timing import Measured
from simlab.core import bundled
from simlab.core.errors import SimlabError, number_of, public
from simlab.core.files import OutputFolder, PathLike, guarded, several, write_text
from simlab.core.limits import MAX_REQUEST_TOKENS, check_range
from simlab.core.notes import Note, announce, long_job
from simlab.core.prompts import Prompt, Prompts
from simlab.engines.llamacpp.build import ServerFlags
from simlab.engines.llamacpp.models import Models
from simlab.engines.remote.launch import Launch
from simlab.engines.remote.process import OutOfTime
from simlab.recording.workload import Workload, takes_workload
from simlab.simulation.sweeps.results import write_csv

_RESULT, _REPLAYED = "tune.json", "replayed.csv"
_MINUTES, _LAUNCHED_MINUTES, _MOST_MINUTES = 20, 60, 7 * 24 * 60


def _mixed(prompts: list[Prompt], seed: int) -> list[Prompt]:
    """Shuffle the distinct prompts and interleave their groups, so that any stretch of them is like the whole."""
    distinct = list({json.dumps(prompt.content): prompt for prompt in reversed(prompts)}.values())
    groups = defaultdict(list)
    for prompt in random.Random(seed).sample(distinct, len(distinct)):
        groups[prompt.group].append(prompt)
    places = (((index + 0.5) / len(group), prompt) for group in groups.values() for index, prompt in enumerate(group))
    return [prompt for _, prompt in sorted(places, key=lambda place: place[0])]


def _predicted(setup: EngineSetup, candidates: list[Finalist], sources: list[Source]) -> list[dict[str, Any]]:
    """Return a row for each setting, with its prediction for the requests that `sources` hold."""
    rows = []
    for one in [Finalist("plain decoding", PLAIN, 1.0), *candidates]:
        rows.append(row := vars(one) | {"predicted_speedup": one.estimate, "low_share": None})
        if one.drafter and one.policy:
            rounds = replayed(setup, sources[one.source], [one.drafter], [one.policy]).iloc[0]
            row |= {f"predicted_{name}": rounds[name] for name in ("speedup", "drafted", "accepted")}
            # The profile's times for a prompt are surer than those of a few requests. A head has only the latter.
            row |= {name: rounds[name] for name in ("prefill_ratio", "low_share")}
    return rows


def _table(predicted: list[dict[str, Any]], measured: dict[str, Measured]) -> pd.DataFrame:
    """Set each setting's prediction beside its measurement."""
    rows = []
    for row in predicted:
        figures = measured[row["settings"]]._asdict() if measured else dict.fromkeys(Measured._fields)
        rows.append(row | {"measured_speedup": figures.pop("speedup")} | figures | row)
    optional = ("estimate", "predicted_speedup", "measured_speedup", "noise", "prefill_ratio", "low_share")
    return pd.DataFrame(rows).astype(dict.fromkeys(optional, float))


def _tuned(stages: Stages, prompts: list[Prompt], repeats: int, show: bool) -> Tuning:
    stages.record_and_profile(prompts, repeats)
    setup, (chosen_on, timed_on) = stages.setup, stages.split(repeats)
    candidates, search, why = stages.choose(chosen_on)
    speedups = (1, *(one.estimate or 1 for one in candidates))
    decoding_s = stages.run_s(timed_on) - setup.start_s
    minutes = repeats * sum(setup.start_s + decoding_s / speedup for speedup in speedups) / 60
    others = number_of(len(timed_on), "other prompt")
    stages.tell(f"Timing {len(speedups)} settings on {others}: about {minutes:.1f} minutes.")
    settings = [one.settings for one in candidates]
    table = partial(_table, _predicted(setup, candidates, stages.sources_of(timed_on)))
    measured, done = stages.watch.compare(
        settings, timed_on, repeats, stages.end_s("timing"), show, lambda so_far: any(unconfirmed(table(so_far)))
    )
    if not done:
        stages.ran_short(
            "The time ran out before the settings were timed, so every figure is an estimate. The recording and the "
            "profile are kept: run the same command again to go on to the timing."
        )
    elif done < repeats:
        stages.ran_short(f"There was time for {done} of the {repeats} timed repeats. --minutes allows more.")
    tokens = [sum(len(item.output) for item in items) for items in (timed_on, chosen_on)]
    timed = with_expected(table(measured), tokens[0] / sum(tokens))
    prefill_ms, decode_ms = map(sum, zip(*map(stages.plain_ms, timed_on + chosen_on)))
    tuning = decide(timed, search.table, why, prefill_ms / decode_ms, setup.engine.do_not_speculate, done)
    page = stages.report(search)
    return replace(
        tuning,
        command=setup.command(tuning.settings if tuning.speculate else PLAIN),
        chosen_on=[item.id for item in chosen_on],
        timed_on=[item.id for item in timed_on],
        repeats=done,
        report=page,
        next_step=stages.again(repeats if not done else 2 * repeats) if tuning.verdict == "open" else None,
    )


@public
@guarded()
@takes_workload
def tune(
    target: PathLike | None = None,
    drafter: PathLike | Sequence[PathLike] | None = None,
    prompts: Prompts | None = None,
    *,
    out: PathLike,
    engine: str = "llamacpp",
    launch: str | None = None,
    concurrency: int = 1,
    api_key_env: str | None = None,
    llamacpp: PathLike | None = None,
    server_flags: ServerFlags = (),
    method: str | None = None,
    minutes: float | None = None,
    max_new_tokens: int = 128,
    depth: int | None = None,
    repeats: int = 3,
    progress: bool = False,
    **options: Any,
) -> Tuning:
    """Find an engine's fastest speculative flags on this machine, within `minutes`.

    For llama.cpp, `target` is a GGUF file, and `drafter` a draft model, a head, "mtp" for the target's own layers, or
    None for n-grams alone. For vLLM, SGLang and mlx-lm, `launch` is the shell's command that starts a plain server, and
    `drafter` may list several models or methods. Those are timed with `concurrency` requests in flight.

    The folder `out` gets the trace, the profile and a report. A run that was stopped goes on from its finished work.
    """
    began_s = time.monotonic()
    minutes = (_LAUNCHED_MINUTES if launch else _MINUTES) if minutes is None else minutes
    check_range("--minutes", minutes, 0.01, _MOST_MINUTES)
    check_range("--repeats", repeats, 1, 1000)
    check_range("--depth", 2 if depth is None else depth, 2, 64)
    check_range("--max-new-tokens", max_new_tokens, 3, MAX_REQUEST_TOKENS)
    workload = Workload(max_new_tokens, **options)
    mixed = _mixed(workload.read(prompts or bundled.prompts()), workload.seed)
    if len(mixed) < 2:
        raise SimlabError("Give two different prompts or more: settings are chosen on some, and timed on the others.")
    drafters, deadline_s = [str(one) for one in several(drafter)] if drafter else [], began_s + 60 * minutes
    setup: EngineSetup
    if engine == "llamacpp":
        if target is None or launch or api_key_env or concurrency != 1 or len(drafters) > 1:
            raise SimlabError(
                "llama.cpp is tuned from a GGUF file as --target, and at most one --drafter. --launch, --concurrency "
                "and --api-key-env go with --engine vllm, sglang or mlx."
            )
        models = Models(target, next(iter(drafters), None), llamacpp, server_flags, method)
        setup = LlamaCppSetup(models, workload, depth, progress, deadline_s)
    elif not launch or target or llamacpp or server_flags:
        raise SimlabError(
            f"--engine {engine} is tuned from --launch, which holds the model and all the server's flags."
        )
    else:
        given: dict[str, Any] = {"method": method, "concurrency": concurrency, "depth": depth, "show": progress}
        setup = LaunchedSetup(engine, Launch(launch, api_key_env), drafters, workload, deadline_s=deadline_s, **given)
    text = "These figures are for simlab's own short prompts. Give --prompts for your own work."
    notes = announce([Note("bundled-prompts", text)] * (not prompts) + setup.notes)
    files = [name for source in range(setup.most_sources) for name in file_names(source)]
    folder = OutputFolder(out, (*files, _RESULT, _REPLAYED))
    with setup.journal(folder.path / "tune.partial") as journal:
        stages = Stages(setup, journal, folder, began_s, minutes, progress)
        try:
            with long_job():
                tuning = _tuned(stages, mixed, repeats, progress)
        except OutOfTime:
            raise SimlabError(
                f"{minutes:g} minutes were not enough to get an answer. The finished work is kept in {out}: run the "
                "command again with more --minutes to go on, or use a lower --max-new-tokens and a new --out."
            ) from None
        tuning.notes, tuning.seconds = (
            announce(notes + setup.notes + tuning.notes + stages.notes),
            time.monotonic() - began_s,
        )
        with folder.staged() as scratch:
            write_text(scratch / _RESULT, json.dumps(tuning.to_dict(), indent=2) + "\n")
            write_csv(tuning.replayed, scratch / _REPLAYED)
        if tuning.repeats:
            journal.discard()
    return tuning
