"""The stages of a recording with torch: the target, then each drafter, with one in memory at a time where possible."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from simlab.core.notes import notify
from simlab.core.progress import progress_bar
from simlab.core.tokens import text_pieces, token_texts
from simlab.recording import inputs
from simlab.recording.drafters import Setup
from simlab.recording.drafters.base import ModelDrafter
from simlab.recording.journal import Journal
from simlab.recording.models.devices import PassTooLarge, free_memory
from simlab.recording.models.model import Model, batched_kernels, versions
from simlab.recording.models.sampling import Overflow
from simlab.recording.outputs import generate_outputs, score_outputs
from simlab.recording.plan import Item, Plan, drafted_ids, turn_by_turn
from simlab.traces import Trace

_SCORED_TOGETHER = 16  # The target's distributions along this many outputs are tested together, and then stored.


def _facts_of(stage: str) -> str:
    """Name the journal's file that says how the drafter of this stage was loaded."""
    return "drafter" + stage.removeprefix("drafts")


class LocalRecording:
    """The stages of one recording. Each skips the requests that the journal already holds."""

    def __init__(
        self, given: inputs.Inputs, setups: dict[str, Setup], plan: Plan, journal: Journal, show: bool
    ) -> None:
        self.given, self.setups, self.plan, self.journal, self.show = given, setups, plan, journal, show

    @contextlib.contextmanager
    def _loaded(self, target: Model) -> Iterator[None]:
        self.journal.write("target", {"dtype": target.loaded_dtype, "device": target.device})
        with batched_kernels(target):
            yield

    def _run(
        self, stage: str, items: list[Item], model: Model, role: str, work: Callable[[list[Item], Plan], None]
    ) -> None:
        """Do the `work` on the requests that lack this stage. Where memory runs out, go on at half the batch size."""
        left, plan = self.journal.left(stage, items), self.plan
        while left:
            try:
                with model.running(f"recording the {role}", "leave out the longest prompts"):
                    work(left, plan)
                return
            except PassTooLarge:
                if plan.batch_size == 1:
                    raise
            plan = replace(plan, batch_size=plan.batch_size // 2)
            notify(
                "smaller-batches",
                f"The {role} ran out of memory, so it goes on at --batch-size {plan.batch_size}.",
                role,
                "info",
            )
            free_memory(model.device)
            left = [item for item in left if not self.journal.has(stage, item)]

    def outputs(self, target: Model) -> None:
        def work(left: list[Item], plan: Plan) -> None:
            with (
                self._loaded(target),
                torch.inference_mode(),
                progress_bar("Target", len(left) * plan.max_new_tokens, self.show) as advance,
            ):
                for item, output, support in generate_outputs(target, left, plan, advance):
                    if support:
                        self.journal.write_support(item, support)
                    self.journal.write("output", output, item)

        def complete(items: list[Item]) -> list[Item]:
            for item in items:
                item.key  # noqa: B018 (This fixes the key before the output is known.)
                self.check_length(item)
            self._run("output", items, target, "target", work)
            for item in items:
                item.output = self.journal.read("output", item)
            return items

        self.given.items = turn_by_turn(self.given.items, self.given.encoder, self.plan.eos, complete)

    def supports(self, target: Model) -> None:
        """Store the target's distribution along the outputs that lack it, as sampled drafts are coupled to it."""
        left = [item for item in self.given.items if not self.journal.has_support(item)]
        if not left:
            return
        with (
            target.running("reading the outputs with the target", "lower --batch-size"),
            self._loaded(target),
            torch.inference_mode(),
            progress_bar("Target", len(left), self.show) as advance,
        ):
            for items in (left[low : low + _SCORED_TOGETHER] for low in range(0, len(left), _SCORED_TOGETHER)):
                for item, support in zip(items, score_outputs(target, items, self.plan)):
                    self.journal.write_support(item, support)
                advance(len(items))

    def check_length(self, item: Item) -> None:
        for setup in self.setups.values():
            runs = (
                not item.output
                or self.plan.sampling.samples_drafts
                or bool(setup.drafter and setup.drafter.needs_target)
            )
            setup.check_length(len(item.prompt) + self.plan.max_new_tokens, item.id, runs)

    def drafts(self, drafter: ModelDrafter, stage: str) -> None:
        def work(left: list[Item], plan: Plan) -> None:
            with (
                self._loaded(drafter.target) if drafter.needs_target else contextlib.nullcontext(),
                drafter.recording() as facts,
                torch.inference_mode(),
                progress_bar("Drafter", sum(len(item.output) for item in left), self.show) as advance,
            ):
                self.journal.write(_facts_of(stage), facts)
                for item, fields in drafter.record(left, plan, self.journal.read_support):
                    self.journal.write(stage, fields, item)
                    advance(len(item.output))

        self._run(stage, self.given.items, drafter.target if drafter.needs_target else drafter.model, "drafter", work)

    def in_turn(
        self, stages: dict[str, str], generates: bool, passed: list[Any]
    ) -> Generator[tuple[str, Overflow | None], None, None]:
        """Run the target and then each drafter. Yield each drafter's name as it is done, with any overflow.

        A model that the caller `passed` in stays loaded. One that was loaded here is unloaded once its work is done.
        """
        target, drafters = self.given.vocabulary, {name: setup.drafter for name, setup in self.setups.items()}
        heads = {name: drafter for name, drafter in drafters.items() if drafter and drafter.needs_target}
        for item in self.given.items:
            self.check_length(item)
        for head in heads.values():
            head.keep_room()
        with contextlib.ExitStack() as loaded:
            if not any(target is one for one in passed):
                loaded.callback(target.unload)
            for head in list(heads.values())[:1]:  # Weights that do not fit are refused before the target's work.
                head.prepare(self.plan)
            if generates:
                self.outputs(target)
            if self.plan.sampling.samples_drafts:
                self.supports(target)
            for name in [*heads, *(name for name in drafters if name not in heads)]:
                drafter, overflow = drafters[name], None
                if name not in heads:
                    loaded.close()
                try:
                    if drafter:
                        drafter.prepare(self.plan)
                        self.drafts(drafter, stages[name])
                except Overflow as error:
                    overflow = error
                finally:
                    if drafter and not any(drafter.model is one for one in passed):
                        drafter.unload()
                yield name, overflow

    def trace(self, header: dict[str, Any], stage: str, name: str) -> Trace:
        tokenizer, items = self.given.vocabulary.tokenizer, self.given.items
        used: set[int] = set()
        for item in items:
            fields = self.journal.read(stage, item) or {}
            used.update(item.prompt, item.output, drafted_ids(fields))
        loaded = None if header["kind"] == "tokens" else self.journal.read(_facts_of(stage))
        drafter = {f"drafter_{key}": value for key, value in (loaded or {}).items()}
        facts = {"versions": versions(), "token_text": token_texts(tokenizer, used)}
        requests = (
            item.fields()
            | {"text": text_pieces(tokenizer, item.prompt, item.output)}
            | (self.journal.read(stage, item) or {})
            for item in items
        )
        return Trace.from_requests(header | (self.journal.read("target") or {}) | drafter | facts, requests, name)

    def rescue(self, header: dict[str, Any], path: Path, error: Overflow) -> Overflow:
        """Save the target's outputs, as a run in another precision cannot resume. Return the error that says so."""
        keys = ("target", "eos", "max_new_tokens", "temperature", "top_p", "top_k", "seed", *self.given.origin)
        plain = {key: header[key] for key in keys if key in header} | {"kind": "tokens"}
        self.trace(plain, "no drafts", str(path)).save(path, keep_old=True)
        self.journal.discard()
        shard = " and --shard" if "shard" in header else ""
        return Overflow(
            f"{error} The target's outputs are kept: give --completions {path} in place of --prompts{shard}."
        )
