"""What a report is made from: flags, a TOML experiment file, or an earlier report's manifest."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, WrapValidator

from simlab import __version__
from simlab.core import bundled
from simlab.core.errors import SimlabError, explain_invalid, public
from simlab.core.files import PathLike, plain_name, read_text, read_toml, reading, same_file, several, sha256, unwatched
from simlab.core.notes import notify
from simlab.core.records import parse_json
from simlab.drafters.specs import members_of
from simlab.hardware.profile import make_profile
from simlab.policies.grids import each_given
from simlab.policies.specs import policy_file
from simlab.simulation.options import Options
from simlab.simulation.pairing import each_trace
from simlab.simulation.statistics.entrants import Grids

MANIFEST_VERSION = 3  # One of format 1 or 2 stands for a full report, and one of format 1 for simlab 0.1.0's grids.

_Several = Annotated[list[Any], BeforeValidator(several)]
_Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
_PLURALS = {"trace": "traces", "policy": "policies"}
_SPEC_KEYS = ("policies", "drafter", "show_policy")  # A spec under one of these keys may name a Python file.


class _StoredSpec(str):
    """A spec that was read from a file, so that the user has not asked for any code that it names."""


# pydantic would turn a stored spec into plain text.
_Spec = Annotated[str | None, WrapValidator(lambda spec, check: spec if isinstance(spec, _StoredSpec) else check(spec))]


def _code_files(settings: dict[str, Any], kind: type[str] = str) -> list[str]:
    """Return the Python files that the specs of this kind name in these settings."""
    files: list[str | None] = []
    for key in _SPEC_KEYS:
        for spec in (spec for spec in each_given(settings.get(key) or ()) if isinstance(spec, kind)):
            files += [policy_file(member.strip()) for member in (members_of(spec) if key == "drafter" else [spec])]
    return list(dict.fromkeys(filter(None, files)))


def check_code_is_asked_for(settings: dict[str, Any], run_code: bool) -> None:
    """Refuse settings that would run code which only an experiment's file or a manifest names."""
    if not run_code and (files := _code_files(settings, _StoredSpec)):
        raise SimlabError(
            f"The experiment or manifest names the Python code {', '.join(files)}, which has not been run. Such code "
            "can do anything that you can. If you trust it, add --run-code, or in Python run_code=True."
        )


class _ReportInputs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    hardware: _Several | None = None
    policies: _Several | None = None
    draft_ms: float | None = None
    target_ms: float | None = None
    with_usual: bool | None = None  # Whether every usual policy joins `policies`.
    grids: Grids | None = None
    show_request: _Text | None = None  # This and the next choose what is drawn round by round.
    show_policy: _Spec = None
    concurrency: Annotated[list[PositiveInt], BeforeValidator(several)] | None = None  # Loads ask for load curves.
    rate: Annotated[list[PositiveFloat], BeforeValidator(several)] | None = None


# The keys that the experiment sets for all its traces, and that a trace may set for itself. A report has one seed.
_OPTIONS: dict[str, Any] = {
    option.name: (option.metadata["kind"] | None, None)
    for option in dataclasses.fields(Options)
    if option.name not in ("seed", "acceptance")
}
_OPTIONS["drafter"] = _Spec, None
Shared: Any = pydantic.create_model("Shared", __base__=_ReportInputs, **_OPTIONS)


class Entry(Shared):
    path: Any  # This is a file, a bundled name or a Trace.
    dataset: str | None = None  # This heads its column in the main table.
    target: str | None = None
    label: str | None = None  # This names its drafter in the main table.
    results: list[dict[str, float]] | None = None  # A manifest keeps the `user_results` of each profile here.


def _entries(value: Any) -> list[Any]:
    return [item if isinstance(item, dict | Entry) else {"path": item} for item in each_trace(value)]


@public
class Experiment(Shared):
    traces: Annotated[list[Entry], BeforeValidator(_entries), Field(min_length=1)]
    title: str = "Speculative decoding results"
    seed: int = 0
    full: bool = False  # If true, no setting is screened out, and every figure is written in every form.

    def settings_of(self, entry: Entry) -> dict[str, Any]:
        """Return the entry's settings, filled in from those of the experiment."""
        pairs = ((key, getattr(holder, key)) for holder in (self, entry) for key in Shared.model_fields)
        return {key: value for key, value in pairs if value is not None}

    @property
    def runs_code(self) -> bool:
        """Whether a policy or a drafter comes from a Python file."""
        return any(_code_files(self.settings_of(entry)) for entry in self.traces)


def make_experiment(fields: dict[str, Any], where: str) -> Experiment:
    try:
        return Experiment.model_validate(fields)
    except pydantic.ValidationError as error:
        raise SimlabError(
            f"{where}: {explain_invalid(error, {**Experiment.model_fields, **Entry.model_fields})}"
        ) from None


def _resolved(fields: Any, folder: Path, where: str) -> Any:
    """Put the keys in lower case, resolve file names against the file's folder, and mark the specs as stored."""

    def beside(name: Any, key: str) -> Any:
        if key == "hardware" and isinstance(name, dict):
            return make_profile(name, where)
        if key == "traces" and isinstance(name, dict):
            return _resolved(name, folder, where)
        if not isinstance(name, str):
            raise SimlabError(f"{where}: '{key}' takes text, but has {name!r:.40}.")
        file = policy_file(name) if key == "policies" else name
        with unwatched(), reading(name):
            return str(folder / file) + name.removeprefix(file) if file and (folder / file).is_file() else name

    if not isinstance(fields, dict):
        raise SimlabError(f"{where} describes no experiment.")
    keys = {_PLURALS.get(key.lower(), key.lower()): value for key, value in fields.items()}
    if isinstance(keys.get("drafter"), str):
        keys["drafter"] = "+".join(beside(member, "policies") for member in members_of(keys["drafter"]))
    for key in keys.keys() & {"traces", "hardware", "policies", "path"}:
        value = keys[key]
        keys[key] = (
            [beside(item, key) for item in value] if isinstance(value, list) and key != "path" else beside(value, key)
        )
    for key in keys.keys() & {*_SPEC_KEYS}:
        if isinstance(keys[key], str):
            keys[key] = _StoredSpec(keys[key])
        elif key == "policies":
            keys[key] = [*map(_StoredSpec, keys[key])]
    return keys


@public
def load_experiment(path: PathLike) -> Experiment:
    """Read a TOML experiment file, or a report's manifest.json, whose inputs must be as they were.

    No code is run. If the file names any, `report` needs `run_code=True` for this experiment.
    """
    folder = Path(path).parent
    if plain_name(path).suffix.lower() != ".json":
        return make_experiment(_resolved(read_toml(path), folder, str(path)), str(path))
    manifest = parse_json(read_text(path), str(path))
    if not isinstance(manifest, dict) or manifest.get("simlab_report") not in (1, 2, MANIFEST_VERSION):
        raise SimlabError(f"{path} is no manifest of a report, or is from a newer simlab.")
    if not isinstance(manifest.get("inputs"), dict):
        raise SimlabError(f"{path} is damaged: it lacks the hashes of its inputs.")
    if manifest.get("version") != __version__:
        notify(
            "other-version",
            f"{path} is from simlab {manifest.get('version')}, and this is {__version__}, so figures may differ.",
            path,
        )
    for name, digest in manifest["inputs"].items():
        file = bundled.traces().get(name) or folder / name
        if sha256(file) != digest:
            raise SimlabError(f"{name} has changed since the report of {path} was made, so it cannot be made again.")
    fields = _resolved(manifest.get("experiment"), folder, str(path))
    implied = {1: {"grids": "0.1.0", "full": True}, 2: {"full": True}}.get(manifest["simlab_report"], {})
    experiment = make_experiment(fields | implied, str(path))
    for entry in experiment.traces if manifest.get("version") != __version__ else ():
        entry.results = None
    return experiment


def experiment_of(source: Any, out: Path, settings: dict[str, Any]) -> Experiment:
    """Make an experiment from `report`'s arguments. The `settings` replace the keys that `source` has."""
    given = {key: value for key, value in settings.items() if value is not None}
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if isinstance(source, str | Path) and plain_name(source).suffix.lower() in (".toml", ".json"):
        again = same_file(source, out / "manifest.json")  # A report may be made again in its own folder.
        with unwatched() if again else contextlib.nullcontext():
            source = load_experiment(source)
    if not isinstance(source, Experiment):
        return make_experiment({"traces": source} | given, "The report's settings")
    if given.keys() & {"policies", "with_usual"}:  # A new comparison is made on the current grids.
        given = {"grids": "usual"} | given
    replaced = {*given, "results"} if given.keys() - {"title"} else {*given}
    entries = [{key: value for key, value in entry if key not in replaced} for entry in source.traces]
    return make_experiment(dict(source) | {"traces": entries} | given, "The experiment")
