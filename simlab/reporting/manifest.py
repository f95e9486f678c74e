"""A report's manifest, which holds all that is needed to make the report again, or to sweep one of its cases."""

import dataclasses
import json
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import pandas as pd

from simlab import __version__
from simlab.core import bundled
from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, plain_name, sha256, write_text
from simlab.core.notes import notify
from simlab.drafters.specs import drafter_grid, members_of
from simlab.policies import BUILT_IN
from simlab.policies.fitting import fit_of
from simlab.policies.grids import bare_name, each_given
from simlab.policies.specs import Policies, parse_grid, policy_file
from simlab.policies.traits import traits
from simlab.reporting.cases import Case
from simlab.reporting.experiment import MANIFEST_VERSION, Entry, Experiment, check_code_is_asked_for, load_experiment
from simlab.reporting.user_code import user_results
from simlab.simulation.options import Options
from simlab.simulation.statistics.entrants import entrants
from simlab.simulation.sweeps.sweep import sweep
from simlab.traces import load_trace


def _from(folder: Path, file: PathLike) -> str:
    """Return a file's path relative to the report, so that a project can move as a whole."""
    return os.path.relpath(Path(file).resolve(), folder.resolve())


def _policy_specs(policies: list[Any], ran: Container[str], inputs: dict[str, str], final: Path) -> list[str]:
    specs = []
    for item in each_given(policies):
        if name := bare_name(item):
            specs.append(name)
            continue
        if isinstance(item, str):
            if file := policy_file(item):
                item = _from(final, file) + item.removeprefix(file)
                inputs[_from(final, file)] = sha256(file)
            specs.append(item)
            continue
        settings = parse_grid(item)
        if not all(traits(policy).built_in for policy in settings):
            notify(
                "policy-without-file",
                "The manifest cannot make this report again, as a policy has no file. Give it as 'my.py:Name:...'.",
            )
        # A policy that was fitted to the report's prompts is stored unfitted, since the report fits it in folds.
        unfitted = (getattr(fit_of(policy), "unfitted", None) or policy for policy in settings)
        specs += [policy.spec if policy.spec in ran else before.spec for policy, before in zip(settings, unfitted)]
    return specs


def write_manifest(experiment: Experiment, cases: list[Case], folder: Path, final: Path) -> None:
    """Write the manifest into `folder`, which is to become `final`.

    Profiles go in whole. Traces, the files of policies and drafters, and the files that those read go in by name and
    hash. A trace with no file is saved. Code can depend on what no hash covers, so `results` keeps the mean speedup of
    each of the user's policies, and a report that comes out otherwise under the same simlab and settings is refused.
    """
    inputs: dict[str, str] = {}
    entries: list[dict[str, Any]] = []
    for entry in experiment.traces:
        members = [case for case in cases if case.entry is entry]
        trace, settings = members[0].given, experiment.settings_of(entry)
        if Path(trace.source).is_file():
            name, file = _from(final, trace.source), Path(trace.source)
        elif bundled.traces().get(trace.source) == trace.path:
            name, file = trace.source, trace.path
        else:
            name = f"inputs/{len(entries) + 1}/{trace.name}.parquet"
            trace.save(file := folder / name)
        inputs[name] = sha256(file)
        fields = {key: value for key, value in settings.items() if key not in ("draft_ms", "target_ms")}
        fields["hardware"] = [
            case.comparison.profile.model_dump(mode="json", exclude_defaults=True) for case in members
        ]
        if "policies" in fields:
            fields["policies"] = _policy_specs(fields["policies"], members[0].comparison.policies, inputs, final)
        if "drafter" in fields:  # A drafter's file is named as a policy's is.
            fields["drafter"] = "+".join(_policy_specs(members_of(fields["drafter"]), (), inputs, final))
        inputs |= {_from(final, path): sha256(path) for case in members for path in case.data_files}
        if any(map(policy_file, [*fields.get("policies", ()), *members_of(fields.get("drafter", ""))])):
            fields["results"] = [user_results(case.comparison) for case in members]
        entries.append(
            {"path": name} | entry.model_dump(include={"dataset", "target", "label"}, exclude_none=True) | fields
        )
    manifest = {
        "simlab_report": MANIFEST_VERSION,
        "version": __version__,
        "seed": experiment.seed,
        "inputs": inputs,
        "experiment": {"title": experiment.title, "seed": experiment.seed, "full": experiment.full, "traces": entries},
    }
    write_text(folder / "manifest.json", json.dumps(manifest, indent=2) + "\n")


_OPTIONS = {option.name for option in dataclasses.fields(Options)}


def _may_be_from_file(given: Policies, entry: Entry) -> bool:
    """Whether the spec may name a policy from one of the report's files. `results` shows any with a built-in's name."""
    if not isinstance(given, str) or policy_file(given):
        return False
    name = given.partition(":")[0].strip()
    return name.lower() not in BUILT_IN or (name != "static" and any(name in means for means in entry.results or ()))


@public
def sweep_case(
    manifest: PathLike, case: int, policies: Policies | None = None, *, run_code: bool = False, **changes: Any
) -> pd.DataFrame:
    """`sweep` on the trace, profile and options of a report's case, counted from 1. `changes` replace those.

    With no `policies`, it tries the report's. A setting from one of the report's own policy files may be named as the
    report names it, without its file. The Python files of the report's policies and drafter are run only where
    they are needed, and are refused then unless `run_code` allows them.
    """
    if plain_name(manifest).suffix.lower() not in (".json", ".toml"):
        raise SimlabError(f"--case picks a case of a report, so give its manifest.json, not {manifest}.")
    experiment = load_experiment(manifest)
    cases = [
        (entry, profile)
        for entry in experiment.traces
        for profile in experiment.settings_of(entry).get("hardware") or [None]
    ]
    if not 1 <= case <= len(cases):
        raise SimlabError(f"{manifest} has no case {case}: they run from 1 to {len(cases)}.")
    entry, profile = cases[case - 1]
    settings = experiment.settings_of(entry)
    kept = {key: value for key, value in settings.items() if key in _OPTIONS}
    kept["seed"] = experiment.seed
    if "drafter" in changes:
        kept.pop("drafter", None)
    check_code_is_asked_for(kept, run_code)
    if policies is None:
        check_code_is_asked_for({"policies": settings.get("policies")}, run_code)
        # The usual grids depend on the drafter, so they are those of the first that is asked for.
        first: dict[str, Any] = {"drafter": drafter_grid(changes["drafter"])[0]} if "drafter" in changes else {}
        asked = settings.get("policies"), Options(**kept | first), settings.get("with_usual", False)
        policies = entrants(load_trace(entry.path), *asked, settings.get("grids", "usual")).settings[1:]
        kept["skip_unanswerable"] = True
    else:
        policies = list(each_given(policies))
        in_files = [spec for spec in settings.get("policies", ()) if policy_file(spec)]
        if in_files and any(_may_be_from_file(item, entry) for item in policies):
            check_code_is_asked_for({"policies": in_files}, run_code)
            by_spec = {policy.spec: policy for policy in parse_grid(in_files)}
            policies = [by_spec.get(item, item) if isinstance(item, str) else item for item in policies]
    kept |= {"hardware": profile, "draft_ms": settings.get("draft_ms"), "target_ms": settings.get("target_ms")}
    return sweep(entry.path, policies, **kept | changes)
