"""Record, profile, replay, and then time the best few settings on other prompts."""

import json
import random
import time
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from simlab import bundled
from simlab.engines.llamacpp.build import ServerFlags
from simlab.engines.llamacpp.models import Models
from simlab.engines.llamacpp.process import OutOfTime
from simlab.errors import SimlabError, SimlabWarning, checks_options
from simlab.files import OutputFolder, PathLike, guarded, unwatched, write_text
from simlab.hardware.from_server import ROOM_TOKENS, measure_server
from simlab.hardware.profile import Profile, make_profile
from simlab.limits import MAX_REQUEST_TOKENS, check_range
from simlab.progress import tell
from simlab.prompts import Prompt, Prompts, read_prompts
from simlab.recording.from_gguf import GgufRecording, Workload
from simlab.recording.journal import Journal
from simlab.recording.plan import Item
from simlab.sweeps.as_timed import replayed
from simlab.sweeps.results import announce, write_csv
from simlab.tokens import TemplateArguments
from simlab.traces import Trace
from simlab.tuning.heads import MOST_RUNS, fit_head, head_finalists
from simlab.tuning.search import Candidate, Search, defaults_of
from simlab.tuning.timing import PLAIN, TOO_SHORT, Measured, Stopwatch, kept
from simlab.tuning.verdict import Tuning, decide, with_expected

_TRACE, _PROFILE, _RESULT, _REPLAYED, _REPORT = "trace.parquet", "profile.toml", "tune.json", "replayed.csv", "report"
# The share of --minutes by whose end each stage should be done. What one leaves over goes to the next.
_ENDS = {"target": 0.15, "drafter": 0.3, "profile": 0.45, "search": 0.65, "timing": 0.93}
_REPORT_SECONDS = 20
_LIKE_CONTEXT_TOKENS = 256  # a resumed run keeps its profile while the mean context stays within such a step
_MOST_TIMED_SETTINGS = 6  # plain decoding, the defaults, and the finalists
_MOST_MINUTES = 7 * 24 * 60


def _mixed(prompts: list[Prompt], seed: int) -> list[Prompt]:
    """Each distinct prompt once, with the groups in turn, so that any stretch of them is like the whole."""
    distinct = list({json.dumps(prompt.content): prompt for prompt in reversed(prompts)}.values())
    groups = defaultdict(list)
    for prompt in random.Random(seed).sample(distinct, len(distinct)):
        groups[prompt.group].append(prompt)
    places = (((index + 0.5) / len(own), prompt) for own in groups.values() for index, prompt in enumerate(own))
    return [prompt for _, prompt in sorted(places, key=lambda place: place[0])]


class _Tuner:
    """One run's stages, on one clock."""

    def __init__(
        self,
        recording: GgufRecording,
        journal: Journal,
        folder: OutputFolder,
        began_s: float,
        minutes: float,
        show: bool,
    ) -> None:
        self.recording, self.models, self.journal, self.folder = recording, recording.models, journal, folder
        self._began_s, self._minutes, self._show = began_s, minutes, show
        self.watch = Stopwatch(self.models, recording.workload, journal, self.end_s())
        self.notes: list[str] = []

    def end_s(self, stage: str | None = None) -> float:
        return self._began_s + 60 * self._minutes * _ENDS.get(stage or "", 1)

    def tell(self, text: str) -> None:
        tell(f"[{(time.monotonic() - self._began_s) / 60:.1f} of {self._minutes:g} minutes] {text}", self._show)

    def record(self, prompts: list[Prompt]) -> Trace:
        self.tell(f"Recording up to {len(prompts)} prompts.")
        self.models.check_pair(self.end_s())
        last = "target" if self.models.has_draft_model else "drafter"
        self.recording.outputs(self.journal, prompts, enough_s=self.end_s(last), least=2, least_room=ROOM_TOKENS)
        self.recording.drafts(self.journal, self.end_s("drafter"), least=2)
        trace = self.recording.trace(self.journal, str(self.folder.path / _TRACE))
        with self.folder.staged() as scratch:
            trace.save(scratch / _TRACE)
        if len(trace) < len(prompts):
            self.notes.append(f"There was time for {len(trace)} of the {len(prompts)} prompts. --minutes allows more.")
        return trace

    def profile(self, repeats: int) -> Profile:
        self.tell("Measuring what a round costs.")
        items = self.recording.items
        context = sum(len(item.prompt) + len(item.output) // 2 for item in items) // len(items)
        times: dict[str, Any] = {"show": self._show, "enough_s": self.end_s("profile"), "deadline_s": self.end_s()}

        def measure() -> dict[str, Any]:
            return measure_server(self.models, context=context, repeats=repeats, **times).model_dump()

        key = ["profile", context // _LIKE_CONTEXT_TOKENS, repeats]
        profile = make_profile(kept(self.journal, key, measure) | {"name": Path(_PROFILE).stem}, _PROFILE)
        if repeats > 1 and "repeats" not in profile.spread:
            self.notes.append("There was time to measure the profile only once, so its noise is not known.")
        if self.recording.workload.temperature:
            self.notes.append(
                "The profile is of greedy rounds. Sampling adds a little to each token that it leaves out."
            )
        with self.folder.staged() as scratch:
            profile.save(scratch / _PROFILE)
        return profile

    def run_s(self, items: list[Item], profile: Profile) -> float:
        """About how long one setting takes on these requests, if it is as fast as plain decoding."""
        each_ms = (len(x.prompt) * profile.prefill_token_ms + len(x.output) * profile.target_ms for x in items)
        return self.recording.start_s + sum(each_ms) / 1000

    def as_many_as_fit(self, items: list[Item], profile: Profile, runs: int, seconds: float) -> list[Item]:
        sizes = range(len(items), 0, -1)
        return items[: next((size for size in sizes if runs * self.run_s(items[:size], profile) <= seconds), 1)]

    def split(self, profile: Profile, repeats: int) -> tuple[list[Item], list[Item]]:
        """The requests to choose on, and those to time on: a third, or half of a few, or what there is time for."""
        items = [item for item in self.recording.items if len(item.output) > 2]
        if len(items) < 2:
            raise SimlabError(TOO_SHORT)
        most = max(len(items) // 3, min(len(items) // 2, 4))
        seconds = self.end_s("timing") - max(time.monotonic(), self.end_s("search") * self.models.has_head)
        timed = self.as_many_as_fit(items[:most], profile, repeats * _MOST_TIMED_SETTINGS, seconds)
        if len(timed) < most:
            self.notes.append(f"There was time to run the settings on {len(timed)} prompts. --minutes allows more.")
        return items[len(timed) :], timed

    def choose(self, trace: Trace, profile: Profile, items: list[Item]) -> tuple[list[Candidate], Search, list[str]]:
        """The settings to time, the search behind them, and what explains a head's times."""
        self.tell(f"Replaying every setting on {len(items)} prompts.")
        search, why = Search(trace, profile, self.models, self.end_s("search")), []
        finalists = search.finalists()
        if not search.is_whole:
            self.notes.append("There was no time to replay every stack of drafters. --minutes allows more.")
        if self.models.has_head:
            some = self.as_many_as_fit(items, profile, MOST_RUNS + 1, self.end_s("search") - time.monotonic())
            self.tell(f"Running the head at a few lengths on {len(some)} prompts.")
            advice = fit_head(self.watch, some, self.end_s("search"), self._show)
            finalists = head_finalists(self.watch, advice, next(iter(finalists), None)) + finalists
            why = ["On the prompts that the head was fitted to:", *advice.why] if advice.why else []
            self.notes.append(
                "A head cannot be replayed. Its prediction is a curve fitted to other prompts than it was timed on."
            )
        return [*finalists, defaults_of(self.models, trace, profile)], search, why

    def report(self, best: Candidate) -> Path | None:
        from simlab.reporting.build import report

        trace, profile, out = (self.folder.path / name for name in (_TRACE, _PROFILE, _REPORT))
        if time.monotonic() + _REPORT_SECONDS > self.end_s():
            self.notes.append(
                f"There was no time for the report. `simlab report` makes one from {trace} and {profile}."
            )
            return None
        self.tell("Writing the report.")
        depth = self.recording.header.get("depth")
        policies = [f"static:k=1..{depth or 64}", *[f"llamacpp:max=1..{depth},p_min=0.1..0.9..0.1"] * bool(depth)]
        try:
            with unwatched(), warnings.catch_warnings(action="ignore", category=SimlabWarning):  # the page shows them
                return report(trace, out, hardware=profile, policies=policies, drafter=None if depth else best.drafter)
        except SimlabError as error:
            self.notes.append(f"No report was written. {error}")
            return None


def _part(trace: Trace, items: list[Item]) -> Trace:
    ids = {item.id for item in items}
    return trace.select(lambda request: request["id"] in ids)


def _table(candidates: list[Candidate], measured: dict[str, Measured], trace: Trace, profile: Profile) -> pd.DataFrame:
    """`trace` holds the requests that were timed."""
    rows = []
    for one in [Candidate("plain decoding", PLAIN, 1.0), *candidates]:
        row: dict[str, Any] = vars(one) | {"predicted_speedup": one.estimate}
        if one.drafter and one.policy:
            found = replayed(trace, profile, [one.drafter], [one.policy]).iloc[0]
            row |= {f"predicted_{name}": found[name] for name in ("speedup", "drafted", "accepted")}
        figures = measured[one.settings]._asdict() if measured else dict.fromkeys(Measured._fields)
        rows.append(row | {"measured_speedup": figures.pop("speedup")} | figures)
    return pd.DataFrame(rows).astype(
        dict.fromkeys(("estimate", "predicted_speedup", "measured_speedup", "noise"), float)
    )


def _tuned(tuner: _Tuner, prompts: list[Prompt], repeats: int, show: bool) -> Tuning:
    trace = tuner.record(prompts)
    profile = tuner.profile(repeats)
    chosen_on, timed_on = tuner.split(profile, repeats)
    candidates, search, why = tuner.choose(_part(trace, chosen_on), profile, chosen_on)
    speedups = (1, *(one.estimate or 1 for one in candidates))
    minutes = repeats * sum(tuner.run_s(timed_on, profile) / speedup for speedup in speedups) / 60
    tuner.tell(f"Timing {len(speedups)} settings on {len(timed_on)} other prompts: about {minutes:.1f} minutes.")
    measured, done = tuner.watch.compare(
        [x.settings for x in candidates], timed_on, repeats, tuner.end_s("timing"), show
    )
    if done < repeats:
        tuner.notes.append(f"There was time for {done} of the {repeats} timed repeats. --minutes allows more.")
    tokens = [sum(len(item.output) for item in items) for items in (timed_on, chosen_on)]
    timed = with_expected(_table(candidates, measured, _part(trace, timed_on), profile), tokens[0] / sum(tokens))
    result = decide(timed, search.table, why)
    page = tuner.report(search.candidate(search.table.iloc[0]))
    return replace(
        result,
        command=tuner.models.command(result.settings if result.speculate else PLAIN),
        chosen_on=[item.id for item in chosen_on],
        timed_on=[item.id for item in timed_on],
        repeats=done,
        report=page,
    )


@checks_options
@guarded()
def tune(
    target: PathLike,
    drafter: PathLike | None = None,
    prompts: Prompts | None = None,
    *,
    out: PathLike,
    llamacpp: PathLike | None = None,
    server_flags: ServerFlags = (),
    method: str | None = None,
    minutes: float = 20,
    max_new_tokens: int = 128,
    depth: int = 16,
    repeats: int = 3,
    field: str | None = None,
    template: str | None = None,
    limit: int | None = None,
    chat: bool | None = None,
    chat_template_kwargs: TemplateArguments = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    progress: bool = False,
) -> Tuning:
    """Find llama-server's fastest speculative flags for these GGUF files on this machine, within `minutes`.

    `drafter` is a draft model, a head, "mtp" for the target's own layers, or None for n-grams alone. The folder `out`
    gets the trace, the profile and a report. A run that was stopped goes on from its finished work.
    """
    began_s = time.monotonic()
    check_range("--minutes", minutes, 0.01, _MOST_MINUTES)
    check_range("--repeats", repeats, 1, 1000)
    check_range("--depth", depth, 2, 64)
    check_range("--max-new-tokens", max_new_tokens, 3, MAX_REQUEST_TOKENS)
    workload = Workload(max_new_tokens, chat, chat_template_kwargs, temperature, top_p, top_k, seed)
    found = _mixed(read_prompts(prompts or bundled.prompts(), field=field, template=template, limit=limit), seed)
    if len(found) < 2:
        raise SimlabError("Give two different prompts or more: settings are chosen on some, and timed on the others.")
    models = Models(target, drafter, llamacpp, server_flags, method)
    first = ["These figures are for simlab's own short prompts. Give --prompts for your own work."] * (not prompts)
    if drafter is None and models.target.has_mtp:
        first.append(f"{models.target.name} holds MTP layers, which --drafter mtp would try.")
    notes, folder = announce(first), OutputFolder(out, (_TRACE, _PROFILE, _RESULT, _REPLAYED))
    recording = GgufRecording(models, workload, depth, progress, began_s + 60 * minutes)
    with recording.journal(folder.path / "tune.partial") as journal:
        tuner = _Tuner(recording, journal, folder, began_s, minutes, progress)
        try:
            result = _tuned(tuner, found, repeats, progress)
        except OutOfTime:
            raise SimlabError(
                f"{minutes:g} minutes were not enough to get an answer. The finished work is kept in {out}: run the "
                "command again with more --minutes to go on, or use a lower --max-new-tokens and a new --out."
            ) from None
        result.notes, result.seconds = notes + result.notes + announce(tuner.notes), time.monotonic() - began_s
        with folder.staged() as scratch:
            write_text(scratch / _RESULT, json.dumps(result.to_dict(), indent=2) + "\n")
            write_csv(result.replayed, scratch / _REPLAYED)
        if result.repeats:
            journal.discard()
    return result
