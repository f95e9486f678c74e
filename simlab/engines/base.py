"""The interface of an engine, and the registry of engines. docs/engines.md gives the built-in engines' sources."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike
from simlab.core.notes import Note, as_notes
from simlab.core.registry import Registry
from simlab.drafters.base import Drafter
from simlab.drafters.imported import Imported
from simlab.drafters.methods import METHODS, Method
from simlab.drafters.recorded import RecordedDrafter
from simlab.drafters.recorded_head import RecordedHead, head_methods
from simlab.drafters.stack import Stacked
from simlab.drafters.table import RoundRule
from simlab.engines import ADVISED_ENGINES, BUILT_IN_ENGINES, shell
from simlab.engines.pairs import PairFacts, pair_of
from simlab.engines.run import Reader, Run, first_speculative
from simlab.hardware.profile import Profile
from simlab.policies import Setting, Static
from simlab.traces import Header

_STACKED_CAPS = (1, 2, 3, 4, 6, 8, 16)


@public
@dataclass(frozen=True)
class Drafting:
    """The drafter for which an engine's settings are written."""

    method: str = "draft_model"
    model: str | None = None  # This is the name or path by which the engine loads the drafter.
    drafter: Drafter | None = None  # This is the drafter that was replayed. Advice from a log has none.
    stacked: tuple["Drafting", ...] = ()  # These drafters run beside the main one.
    ngram_sizes: tuple[int, int] | None = None  # A log may give the shortest and the longest match.
    tree: tuple[int, int] | None = None  # These are the top-k and the verified tokens of a tree that ran.
    length: int | None = None  # This is the draft length, where the drafter sets it and the policy does not.
    batch_size: int = 1  # The server must be able to run this many requests at once.
    queues: bool = False  # Further requests were priced as waiting, so the server must run no more than that.

    @property
    def pair(self) -> PairFacts:
        return pair_of(self.drafter, self.model)

    @property
    def rule(self) -> Method:
        return METHODS.named(self.method)

    @property
    def model_to_load(self) -> str | None:
        """The model that the settings name. Layers of the target need no name, unless they are a separate file."""
        if self.rule.has_model:
            return self.model or "DRAFTER"
        return self.model if self.rule.cost.passes and self.model != self.method else None

    def options(self, engine: str) -> dict[str, Any]:
        """Return the drafter's options, under the names that this engine gives them."""
        return self.drafter.engine_options(engine) if self.drafter else {}


def drafting_of(drafter: Drafter, model: str | None = None, method: str | None = None) -> Drafting:
    """Return what an engine needs to know to give settings for a drafter that was replayed."""
    if isinstance(drafter, Stacked):
        *first, last = (
            replace(drafting_of(part, model, method), length=length or 1)
            for part, length in zip(drafter.parts, drafter.lengths)
        )
        return replace(last, stacked=tuple(first))
    if drafter.method.name not in METHODS and not isinstance(drafter, RecordedDrafter):
        raise SimlabError(f"No engine runs the drafter '{drafter.name}'. Use `simlab sweep` to find its best policy.")
    if not isinstance(drafter, RecordedDrafter):
        return Drafting(
            drafter.method.name, model if drafter.cost.passes else None, drafter, length=drafter.traits.longest
        )
    rule = METHODS.named(method) if method else drafter.method
    if rule.name != drafter.method.name and not isinstance(drafter, Imported):
        raise SimlabError(
            f"This trace is of the method '{drafter.method.name}', not of '{method}'. "
            "For n-grams, use --drafter lookup:ngram=3."
        )
    is_loadable = drafter.traits.has_tokens and not drafter.traits.is_label
    return Drafting(rule.name, model or (drafter.traits.model if is_loadable else None), drafter)


def some_caps(longest: int) -> str:
    """Return the caps at which a search tries a policy with a threshold, written as a list for a grid."""
    return "/".join(str(cap) for cap in sorted({min(cap, longest) for cap in (2, 3, 4, 6, 8, 12, longest)}))


class Engine:
    """An inference engine. A subclass sets `name` and defines `settings`; everything else has a default."""

    name: ClassVar[str]
    batches: ClassVar[bool] = True  # The engine can speculate for several requests at once.
    off: ClassVar[str] = "leave out the speculative flags"  # This tells a user how to turn speculation off.
    method_names: ClassVar[Mapping[str, str]] = {}  # These name the methods that do not list this engine themselves.
    stacks: ClassVar[bool] = False  # The engine can run several drafters together.
    has_p_min: ClassVar[bool] = False  # The engine can end a draft at a token of low confidence.
    grows_trees: ClassVar[bool] = False
    cost_curve: ClassVar[str | None] = None  # A round's time is usually "convex" or "concave" in k.
    samples_drafts: ClassVar[bool] = False  # The settings make a draft model sample when the target does.
    vocab_slack: ClassVar[float] = 0  # A draft model's vocabulary may differ from the target's by this many tokens.
    # This flag sets how many requests run at once. With it comes the number that run under speculation without it.
    batch_limit: ClassVar[tuple[str, int] | None] = None
    dtype_flag: ClassVar[str | None] = None  # This flag sets the precision of the target and its head.
    rounds: ClassVar[RoundRule] = RoundRule()  # `--engine` replays these rounds.
    replayed: ClassVar[bool] = True  # Its rounds are known. Otherwise only `advise` serves the engine.
    log_readers: ClassVar[tuple[Reader, ...]] = ()  # `read_runs` tries these in order.

    def read_runs(self, path: PathLike, k: int | None) -> list[Run]:
        """Return the runs in a log of this engine, and none for any other file. `k` is the user's draft length."""
        return first_speculative(self.log_readers, path, k)

    def name_of(self, method: Method) -> str | None:
        """Return the engine's name for a method, or None if the engine does not run it."""
        return self.method_names.get(method.name) or method.engine_names.get(self.name)

    def check(self, drafting: Drafting) -> None:
        """Refuse a drafter that the engine cannot run."""
        if drafting.stacked and not self.stacks:
            raise SimlabError(f"{self.name} runs one drafter at a time.")
        if drafting.tree and not self.grows_trees:
            raise SimlabError(f"{self.name} drafts no trees.")
        for other in drafting.stacked:
            self.check(other)
        if self.name_of(drafting.rule) is None:
            capable = ", ".join(name for name, one in ENGINES.items() if one.replayed and one.name_of(drafting.rule))
            if not capable:
                raise SimlabError(
                    f"None of these engines runs a {drafting.method} drafter. Use `simlab sweep`, or --drafter lookup."
                )
            raise SimlabError(
                f"{self.name} has no '{drafting.method}' drafter that follows simlab's rule. {capable} can run it."
            )
        drafting.options(self.name)
        if drafting.drafter:
            self.check_vocabularies(drafting.drafter.traits.vocab_sizes)
            self.check_drafts(drafting.drafter)

    def check_drafter(self, drafter: Drafter) -> None:
        """Refuse to replay a drafter that the engine cannot run. A head that names no method may be of any."""
        if isinstance(drafter, RecordedHead) and drafter.method.name not in METHODS:
            self.check_drafts(drafter)
        else:
            self.check(drafting_of(drafter))

    def check_vocabularies(self, sizes: Sequence[int] | None) -> None:
        """Refuse a target and a draft model whose vocabularies have these sizes, if they differ too much."""
        if sizes and abs(sizes[0] - sizes[1]) > self.vocab_slack:
            allowed = f"differ by at most {self.vocab_slack:g} tokens" if self.vocab_slack else "be equal in size"
            raise SimlabError(
                f"{self.name} refuses this pair: the vocabularies must {allowed}, padding included, but the target's "
                f"has {sizes[0]:,} tokens and the drafter's {sizes[1]:,}. Choose another drafter or engine, or resize "
                "the drafter's embeddings to the target's and record again."
            )

    def check_drafts(self, drafter: Drafter) -> None:
        """Refuse drafts that the engine would not make."""
        if drafter.traits.sampled and not self.samples_drafts:
            raise SimlabError(
                f"{self.name} drafts greedily, but this trace's drafts are sampled, and those are accepted at another "
                "rate. Record again with --draft-sampling greedy."
            )

    def rounds_for(self, header: Header, drafter: Drafter) -> RoundRule:
        """Return the engine's rule of rounds for this trace's target and this drafter."""
        return self.rounds

    def as_run(self, drafter: Drafter) -> Drafter:
        """Return the drafter as the engine would run it, which may be by a slightly different rule."""
        return drafter

    def head_widths(self, head: RecordedHead) -> dict[int, str]:
        """Return the spec of a one-pass head at each width that the engine can run."""
        return head.at_each_width(None)

    def forms_of(self, drafter: Drafter) -> list[str]:
        """Return the specs of the drafter's forms among which the engine's flags choose. Most drafters have none."""
        if isinstance(drafter, RecordedHead):
            if drafter.method.name not in METHODS:
                raise SimlabError(
                    f"{self.name}'s settings depend on the kind of head. Set 'method' in the trace's header to one of: "
                    f"{', '.join(head_methods())}."
                )
            return list(self.head_widths(drafter).values())
        if not isinstance(drafter, Stacked):
            return []
        # An engine gives a stack's model a separate draft length, so each usual length or block width is tried.
        *others, last = drafter.members
        specs = self.forms_of(last.drafter)
        if not specs and drafter.lengths[-1] is None:
            caps = sorted({min(cap, last.drafter.traits.depth or cap) for cap in _STACKED_CAPS})
            specs = [f"{last.spec}{',' if ':' in last.spec else ':'}max={cap}" for cap in caps]
        return ["+".join([*(member.spec for member in others), spec]) for spec in specs]

    def search_space(self, drafting: Drafting, longest: int, sklearn: bool) -> list[str]:
        """Return the grids of policies that the engine can run, with drafts of up to `longest` tokens.

        `sklearn` says whether scikit-learn is installed beside the engine.
        """
        return [f"static:k=1..{longest}"]

    def preferred(self, settings: list[Setting]) -> list[Setting]:
        """Return the settings to choose from, out of those that a trace could answer."""
        return settings

    def settings(self, policy: Setting, drafting: Drafting) -> str:
        """Return the text to paste for one setting of the search space."""
        raise NotImplementedError

    def command_line(self, words: Iterable[object], drafting: Drafting) -> str:
        """Return these flags quoted for the shell, with the engine's limit on a batch where the load needs one."""
        if self.batch_limit and (drafting.queues or drafting.batch_size > self.batch_limit[1]):
            words = [*words, self.batch_limit[0], drafting.batch_size]
        pair = drafting.pair
        if pair.head_layout and (pair.dtype, pair.drafter_dtype) == ("float16", "bfloat16") and self.dtype_flag:
            words = [*words, self.dtype_flag, "bfloat16"]  # The head would take the target's float16, and overflow.
        return shell.join(words)

    def settings_at(self, k: int, drafting: Drafting, p_min: float | None = 0) -> str:
        """Return the text to paste for drafts of k tokens that end early below `p_min`. None leaves p-min unset."""
        self.check(drafting)
        if p_min:
            raise SimlabError(f"{self.name} has no p-min.")
        return self.settings(Static(k=k), drafting)

    def settings_by_batch_size(self, best: dict[int, Setting], drafting: Drafting) -> tuple[str, str] | None:
        """Return the text that sets a length for each batch size, with a caveat, if the engine has such a mode."""
        return None

    def caveats(self, drafting: Drafting, profile: Profile | None) -> list[str]:
        """Say where a real run will differ from the prediction."""
        notes: list[str] = []
        if profile and profile.engine not in ("", self.name):
            text = f"'{profile.name}' was measured on another engine, {profile.engine}, so {self.name} will differ."
            notes.append(Note("other-engine", text, profile.name))
        return notes

    @property
    def do_not_speculate(self) -> str:
        return f"# Do not speculate: {self.off}."


ENGINES: Registry[Engine] = Registry(
    "engine",
    {name: f"simlab.engines.{name}:ENGINE" for name in BUILT_IN_ENGINES}
    | {name: f"simlab.engines.others:BY_NAME.{name}" for name in ADVISED_ENGINES},
)
_EngineClass = TypeVar("_EngineClass", bound=type[Engine])


def register_engine(cls: _EngineClass) -> _EngineClass:
    """Let `recommend` and `advise` use this engine and read its logs. Use this function as a class decorator."""
    ENGINES.add(cls.name, cls())
    return cls


def length_ranges(best: dict[int, Setting]) -> list[list[int]]:
    """Return inclusive ranges [from, to, k], starting at 1. A batch size's k holds down to the size before it."""
    ranges: list[list[int]] = []
    for batch_size, setting in best.items():
        if ranges and ranges[-1][2] == setting.values["k"]:
            ranges[-1][1] = batch_size
        else:
            ranges.append([ranges[-1][1] + 1 if ranges else 1, batch_size, setting.values["k"]])
    return ranges


def engine_caveats(engine: Engine, drafting: Drafting, profile: Profile | None) -> list[Note]:
    """Return the engine's caveats as notes. A plug-in's may be plain texts."""
    notes = as_notes(engine.caveats(drafting, profile), "engine-differs", engine.name)
    if drafting.drafter and (recorded := drafting.drafter.traits).is_label and not drafting.model:
        text = f"No engine can load '{recorded.model}'. These figures hold only for a checkpoint that drafts as it did."
        notes.insert(0, Note("drafter-unsaved", text, engine.name, step="Save one, and give it as --drafter-model."))
    return notes
