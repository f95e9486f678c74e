"""A target and a drafter, loaded together, which can run any policy."""

import copy
import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from simlab.core.errors import SimlabError, public
from simlab.core.limits import MAX_REQUEST_TOKENS, check_range
from simlab.core.notes import notify
from simlab.core.prompts import Prompt, Prompts, read_prompts
from simlab.core.tokens import PromptEncoder, TemplateArguments
from simlab.drafters.base import Proposer
from simlab.drafters.specs import DrafterLike, model_and_rest
from simlab.drafters.stack import Stacked
from simlab.drafters.trees import drafter_under
from simlab.hardware.profile import Profile, ProfileLike, optional_profile
from simlab.policies import Draft, Policy, Setting, Static
from simlab.policies.builtin.tree import trees_among
from simlab.policies.fitting import is_unfitted, needs_fit
from simlab.policies.specs import PolicyLike, parse_policy
from simlab.policies.traits import is_plain, observed, prepared, traits
from simlab.recording.drafters import Setup
from simlab.recording.drafters.base import BlockSizes, DraftSettings, as_block_sizes
from simlab.recording.entry import record
from simlab.recording.live.decoder import Decoder, Generation, Round, as_text
from simlab.recording.live.trees import MaskedPass, PathWalk, TreeDecoder, masked_pass_fits
from simlab.recording.models.model import ModelLike, as_model
from simlab.recording.models.readout import FunctionLike, as_function
from simlab.recording.models.sampling import Sampling, check_not_nan
from simlab.recording.models.session import LengthTrial, Session
from simlab.recording.plan import Item, turn_by_turn
from simlab.simulation.named_devices import with_drafter_of
from simlab.simulation.options import Options
from simlab.simulation.prices import Prices, charges_for
from simlab.simulation.sweeps.job import Job, check_costs
from simlab.simulation.sweeps.replay import replay
from simlab.traces import Header, Trace

_SHORTER = "use shorter prompts or drafts, lower --max-new-tokens"


class _Scripted(Policy):
    """A policy that drafts the lengths that the oracle planned, by output position."""

    lengths: dict[int, int]

    def limit(self, draft: Draft) -> int:
        return self.lengths.get(draft.start, 0)


@public
class Pair:
    """A target and a drafter, with the settings that they decode under.

    `drafter` is a model, a drafter that needs none (such as lookup:ngram=3), a stack of those (such as
    ngram-mod+MODEL), or None for plain decoding. `draft_logits` and `signals` are as for `record`.
    """

    def __init__(
        self,
        target: ModelLike,
        drafter: ModelLike | DrafterLike = None,
        *,
        dtype: str = "auto",
        device: str = "auto",
        drafter_device: str | None = None,
        schedule: str = Options.schedule,
        cache_reuse: bool = Options.cache_reuse,
        keep_top: int = 0,
        block_size: BlockSizes = None,
        sub_block_size: int = 8,
        unmask_threshold: float = 0.05,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        draft_sampling: str | None = None,
        draft_logits: FunctionLike = None,
        signals: FunctionLike = None,
    ) -> None:
        functions = as_function(draft_logits, "--draft-logits"), as_function(signals, "--signals")
        settings = DraftSettings(keep_top, as_block_sizes(block_size), sub_block_size, unmask_threshold, (), *functions)
        self.target = as_model(target, dtype, device)
        model, self.lookup = model_and_rest(drafter)  # The rest is what replay takes as its `drafter`.
        self.drafter = None if model is None else as_model(model, dtype, drafter_device or device)
        self.decoding: dict[str, Any] = {"drafter": self.lookup, "schedule": schedule, "cache_reuse": cache_reuse}
        sampling = Sampling(temperature, top_p, top_k, seed)
        self.decoding["seed"] = seed % 2**32
        self.options = Options(**self.decoding)
        self.setup = Setup(self.target, self.drafter, settings, sampling, draft_sampling)
        if self.setup.drafter:
            self.setup.drafter.keep_room()
        self.sampling, self.header = self.setup.sampling, Header(**self.setup.header_fields())
        self.memory: dict[str, dict[str, Any]] = {}  # Each setting keeps here what it learnt from earlier requests.
        sized = self.header.model_copy(update={"target_vocab_size": self.target.vocab_size})
        self._job, self._is_warm = Job(sized, self.options), False
        self.method = self._job.drafter.method.name
        self._masked_pass_fits = LengthTrial(partial(masked_pass_fits, self.target))

    def new_session(self) -> Session:
        """Return the target's session for one request that speculates."""
        return self.setup.drafter.target_session() if self.setup.drafter else Session(self.target)

    def _proposer(self, request_id: str, session: Session, policy: Setting) -> Proposer:
        """Return the Proposer for one request, whose target runs in `session`, from `new_session`."""
        kind, kept = self._job.drafter, self.memory.setdefault(policy.spec, {})
        if "drafter" not in kept:
            kept["drafter"] = kind.new_memory(policy)
        if self.setup.drafter is None:
            return kind.proposer_with(kept["drafter"], self.target.eos) if self.lookup else Proposer()
        random = self.sampling.generator(request_id, 4)
        model = self.setup.drafter.proposer(session, self.sampling, random, self.options.cache_reuse)
        return kind.proposer_with(kept["drafter"], self.target.eos, model) if isinstance(kind, Stacked) else model

    def _tree_verification(self, tokens: int) -> type[PathWalk]:
        """Return the fastest way in which the target can verify a tree at this many tokens."""
        if self._masked_pass_fits(tokens):
            return MaskedPass
        notify(
            "no-tree-attention",
            f"The layers of '{self.target.name}' cannot verify a tree in one pass here, so it is followed a token "
            "at a time. The rounds are right, but the times are not an engine's.",
            self.target.name,
        )
        return PathWalk

    def offloaded(self) -> str | None:
        """Load the models. If one did not fit on the GPUs, return a sentence that says what that does to its times."""
        drafter = self.setup.drafter
        model = self.target if self.target.is_offloaded else drafter and drafter.is_offloaded() and drafter.model
        if not model:
            return None
        return (
            f"Part of '{model.name}' did not fit on the GPUs. Every pass waits for those weights, so more tokens in a "
            "pass look free, and the times are not those of a machine that holds the model."
        )

    def check_timeable(self) -> None:
        if cause := self.offloaded():
            raise SimlabError(
                f"{cause} Free some GPU memory, use smaller or quantised weights, or estimate a profile with "
                "`simlab profile --target-config`."
            )

    def forget(self) -> None:
        """Clear what policies and drafters have learnt, so that the next request is treated as the first."""
        self.memory.clear()

    def check(self, policy: Setting, profile: Profile | None) -> None:
        if not isinstance(policy, Policy):
            raise SimlabError(f"'{policy.spec}' is a log's own rounds, so it cannot run live.")
        if len(self.setup.settings.block_sizes) > 1:
            raise SimlabError("A live run has one width. Give --block-size once.")
        if not is_plain(policy):
            if self.drafter is None and self.lookup is None:
                raise SimlabError(f"'{policy.spec}' needs a --drafter: a model, or lookup:ngram=3.")
            shapes = tuple(tree.shape for tree in trees_among([policy]))  # A live run needs no recording of its tree.
            job = Job(self.header.model_copy(update={"trees": shapes}), self.options) if shapes else self._job
            job.check(policy, "This drafter")
        if needs_fit(policy):
            raise SimlabError(f"'{policy.spec}' must be fitted before it runs live: see `simlab fit`.")
        if is_unfitted(policy):
            notify("unfitted", f"'{policy.name}' has a `fit` hook, but runs as it was given, unfitted.", policy.name)
        check_costs(policy, profile)
        if traits(policy).planned and self.sampling.temperature:
            raise SimlabError("The oracle cannot run live with sampling, as the future is not yet drawn.")

    def record(self, prompts: Prompts, max_new_tokens: int, depth: int, **options: Any) -> Trace:
        """Return a trace of this pair, recorded under the pair's settings."""
        settings = dict(vars(self.setup.settings))
        del settings["trees"]
        if self.drafter:  # A one-pass head drafts its whole block anyway.
            depth = max(depth, self._job.drafter.traits.engine_length or 0)
        options |= {"block_size": settings.pop("block_sizes"), **settings, **vars(self.sampling)}
        return record(self.target, self.drafter, prompts, max_new_tokens=max_new_tokens, depth=depth, **options)

    def scripted(self, rounds: Any) -> Policy:
        """Return a policy that drafts the lengths of these replayed rounds."""
        policy = _Scripted()
        policy.lengths = dict(zip(rounds["start"].tolist(), rounds["drafted"].tolist()))
        return prepared([policy])[0]

    def _warm_up(self, prompt: list[int]) -> None:
        """Warm up once, before any timing, as a device's first passes also load kernels and grow its memory pool."""
        if self._is_warm:
            return
        if cause := self.offloaded():
            notify("offloaded", cause, self.target.name)
        session, random, drafter = self.new_session(), self.sampling.generator("warm-up"), self.setup.drafter
        with torch.inference_mode():
            logits = session.logits(prompt)
            check_not_nan(logits, "target")  # A check in every round would be timed with the round.
            sequence = [*prompt, int(logits.argmax())]
            if drafter:
                proposer = drafter.proposer(session, self.sampling, random, self.options.cache_reuse)
                proposer.prefill(prompt)
                list(itertools.islice(proposer.propose(sequence, ("confidence",)), 1))
            for keep in (1, 2):
                session.logits(sequence, keep, settled=len(prompt) - 1)
        self._is_warm = True

    def decode(
        self, request_id: str, prompt: list[int], policy: Setting, max_new_tokens: int, profile: Profile | None = None
    ) -> Generation:
        """Run one request, and time it."""
        check_range("--max-new-tokens", max_new_tokens, 1, MAX_REQUEST_TOKENS)
        kept = self.memory.setdefault(policy.spec, {})
        before = {key: kept[key] for key in ("drafter",) if key in kept}

        def attempt(setting: Setting) -> Generation:
            if not traits(setting).built_in:  # A user's policy may make the request start again.
                kept.pop("drafter", None)
                kept.update(copy.deepcopy(before))
            return self._decode(request_id, prompt, setting, max_new_tokens, profile)

        with self.target.running("decoding", _SHORTER):
            return observed(policy, attempt)

    def _decode(
        self, request_id: str, prompt: list[int], policy: Setting, max_new_tokens: int, profile: Profile | None
    ) -> Generation:
        self.check(policy, profile)
        assert isinstance(policy, Policy)
        spec, schedule, kind, costs = policy.spec, self._job.schedule, self._job.drafter, None
        tree = drafter_under(kind, policy).traits.tree
        longest = len(prompt) + max_new_tokens + (tree.steps if tree else schedule.overshoot_tokens(policy))
        self.setup.check_length(longest, request_id)
        if traits(policy).planned:
            trace = self.record([Prompt(request_id, prompt)], max_new_tokens, policy.max)
            policy = self.scripted(replay(trace, policy, profile, **self.decoding).rounds)
        elif profile and traits(policy).asks_costs:
            costs = Prices([with_drafter_of(self.header, profile)], charges_for(kind, policy)).costs()
        session = Session(self.target) if is_plain(policy) else self.new_session()
        new_decoder: Callable[..., Decoder] = Decoder
        if tree:
            assert self.setup.drafter
            new_decoder = partial(TreeDecoder, verification=self._tree_verification(longest))
            drafter: Proposer = self.setup.drafter.grower(session, longest)
        else:
            drafter = Proposer() if is_plain(policy) else self._proposer(request_id, session, policy)
        random = self.sampling.generator(request_id, 3)
        self._warm_up(prompt)
        decoder = new_decoder(
            session,
            drafter,
            prompt,
            max_new_tokens,
            self.target.eos,
            self.sampling,
            random,
            request_id,
            kind.signals,
            costs,
            self.memory.setdefault(spec, {}).setdefault("policy", {}),
            kind.draft_signals,
        )
        rounds, prefill_ms, decode_ms = self._timed(decoder, policy)
        text, spans = as_text(self.target.tokenizer, prompt, rounds, trees=tree is not None)
        tokens = [token for round_ in rounds for token in round_.emitted]
        return Generation(request_id, spec, tokens, text, rounds, spans, prefill_ms, decode_ms)

    @torch.inference_mode()
    def _timed(self, decoder: Decoder, policy: Policy) -> tuple[list[Round], float, float]:
        """Return the request's rounds, and the milliseconds of its prefill and of those rounds."""

        def clock_ms() -> float:
            self.setup.synchronise()
            return 1000 * time.perf_counter()

        began_ms = clock_ms()
        if len(decoder.prompt) > 1:  # The last token goes into the first round's pass.
            decoder.target.logits(decoder.prompt[:-1])
        decoder.drafter.prefill(decoder.prompt)
        ready_ms = clock_ms()
        rounds = list(self._job.schedule.decode(decoder, policy))
        return rounds, ready_ms - began_ms, clock_ms() - ready_ms


@public
def generate(
    target: ModelLike,
    drafter: ModelLike | DrafterLike,
    prompts: Prompts,
    policy: PolicyLike = "static:k=5",
    hardware: ProfileLike | None = None,
    *,
    max_new_tokens: int = 128,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    check: bool = True,
    field: str | None = None,
    template: str | None = None,
    limit: int | None = None,
    chat: bool | None = None,
    chat_template_kwargs: TemplateArguments = None,
    **options: Any,
) -> list[Generation]:
    """Decode each prompt for real. With `check`, a greedy run is compared with plain decoding.

    `prompts` is a file or a list. `hardware` is only for a policy that asks for costs. `options` are those of `Pair`.
    """
    setting, parsed = parse_policy(policy), read_prompts(prompts, field=field, template=template, limit=limit)
    profile = optional_profile(hardware, draft_ms, target_ms)
    pair, generations = Pair(target, drafter, **options), list[Generation]()
    if check and pair.sampling.temperature:
        notify(
            "sampled-unchecked",
            "A sampled run keeps the target's distribution, not its tokens, so it is not compared with plain decoding.",
        )
    encoder = PromptEncoder(pair.target, chat, chat_template_kwargs)

    def complete(items: list[Item]) -> list[Item]:
        for item in items:
            generation = pair.decode(item.id, item.prompt, setting, max_new_tokens, profile)
            if check and not pair.sampling.temperature:
                generation = replace(generation, plain=pair.decode(item.id, item.prompt, Static(k=0), max_new_tokens))
            generations.append(generation)
            item.output = generation.tokens
        return items

    for prompt in parsed:
        turn_by_turn([Item.of(prompt, encoder)], encoder, pair.target.eos, complete)
    return generations
