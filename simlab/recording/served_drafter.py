"""Records the drafter that a server was started with, from the counts in the server's replies.

To learn what a round from output position i accepts, the server is sent the prompt and the first i - 1 tokens of the
output. Its prefill gives token i - 1 again, which shows that it still agrees with the output. One whole round follows.
"""

import bisect
import itertools
import operator
import random
from typing import Any, NamedTuple

from simlab.core.errors import SimlabError
from simlab.drafters.methods import METHODS, drafts_of
from simlab.engines.remote.server import LlamaCppServer, RemoteServer, Reply, SglangServer, found
from simlab.recording.plan import Item

_WALK_TOKENS = 64  # An output is generated again in stretches of this length, so that a flipped token wastes little.
_PROBES, _PROBE_PROMPT, _PROBE_TOKENS, _COMMON_IDS = 3, 8, 24, 5000
_LEAST_LEARNT = 4  # Arithmetic alone does not make repeated probes accept this many more tokens in all.


class _Verified(NamedTuple):
    drafted: int
    accepted: int


def _remembers(server: RemoteServer, spec: str) -> SimlabError:
    return SimlabError(
        f"The drafter of {server.url} remembers earlier requests, so it would learn the answers from simlab's "
        f"questions. Record with no --drafter, and replay with --drafter {spec}."
    )


def _agreeing(tokens: list[int], wanted: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, tokens, wanted)))


class ServedDrafter:
    """A server's own drafter. Each subclass reads one engine's counts.

    The constructor finds the server's draft length `k`, and its `method` where the server tells it. It may send a few
    short requests, made from `prompt`.
    """

    k: int
    model: str | None = None
    cure = "Start it with one fixed draft length, and room in its context for a whole draft."

    def __init__(self, server: RemoteServer, method: str | None, depth: int, prompt: list[int]) -> None:
        self.server, self.method = server, method
        self._find(prompt)
        # A draft model is right or wrong at a position whichever round gets there, so any length can be answered.
        self._by_position = drafts_of(self.method) == "model"
        self._always_drafts = drafts_of(self.method) not in (None, "copy")
        self.depth = max(depth, self.k) if self._by_position else self.k

    def _find(self, prompt: list[int]) -> None:
        raise NotImplementedError

    def _ask(self, context: list[int]) -> tuple[list[int], _Verified]:
        """Return the next two tokens, and the round that follows the first of them."""
        raise NotImplementedError

    def _generate(self, context: list[int], tokens: int) -> tuple[list[int], list[_Verified]]:
        """Return the next tokens, and all the rounds after the first of them if those are known."""
        return self.server.complete(context, tokens).tokens, []

    def header_fields(self) -> dict[str, Any]:
        fields = {"kind": "lengths", "drafter": self.model, "method": self.method}
        return fields | {"depth": self.depth, "served_k": self.k}

    def _walk(self, item: Item) -> tuple[dict[int, _Verified], list[int]]:
        """Generate the output again. Return the rounds seen, by position, and where the server chose another token."""
        rounds, flips, at = {}, [], 0
        while wanted := item.output[at : at + _WALK_TOKENS]:
            tokens, steps = self._generate(item.prompt + item.output[:at], len(wanted))
            start, at = at + 1, at + _agreeing(tokens, wanted)
            for step in steps:
                if start <= at:
                    rounds[start] = step
                start += step.accepted + 1
            if tokens != wanted:
                flips.append(at)
                at += 1
        return rounds, flips

    def record(self, item: Item) -> dict[str, Any]:
        """Return what a round from each position drafts and accepts, and the positions of flipped tokens."""
        output, (seen, flips) = item.output, self._walk(item)
        rounds: list[_Verified | None] = [_Verified(0, 0)]  # The first token comes from the prefill.
        flipped = set(flips)
        while (at := len(rounds)) < len(output):
            if (step := seen.get(at)) is None:
                tokens, step = self._ask(item.prompt + output[: at - 1])
                if (same := _agreeing(tokens, output[at - 1 : at + 1])) < 2:
                    flipped.add(at - 1 + same)
                    step = step._replace(accepted=0) if same and len(tokens) > 1 else None
            if step is None:
                rounds.append(None)
                continue
            if not 0 <= step.accepted <= step.drafted <= self.k or (self._always_drafts and step.drafted != self.k):
                raise SimlabError(
                    f"{self.server.url} drafted {step.drafted} tokens and accepted {step.accepted}, where a "
                    f"{self.method or 'served'} drafter was to draft {self.k}. {self.cure}"
                )
            # The server counts what matches its own tokens, which are the output's only up to a flip.
            end = [*flips, len(output)][bisect.bisect_left(flips, at)]
            accepted = min(step.accepted, end - at)
            if self._by_position:  # One round tells of each token that it checked.
                rounds += [_Verified(self.k, 1)] * accepted + [_Verified(self.k, 0)] * (accepted < self.k)
            else:
                rounds.append(_Verified(step.drafted, accepted))
        return self._filled(rounds[: len(output)]) | ({"flipped": sorted(flipped)} if flipped else {})

    def _filled(self, rounds: list[_Verified | None]) -> dict[str, Any]:
        """Return the rounds' columns. A position that could not be asked about takes the next one's round."""
        step, drafted, accepted = _Verified(self.k, 0), [], [0]
        for known in reversed(rounds):
            step = known or step
            drafted.append(step.drafted)
            accepted.append(min(accepted[-1] + 1, self.depth) if self._by_position and step.accepted else step.accepted)
        return {"accepted": accepted[:0:-1], "drafted": drafted[::-1]}


class _VllmDrafter(ServedDrafter):
    """vLLM does not say which method it runs. It lists no step that drafted nothing, and where a prompt has just one
    token that is not in the cache, it lists the prefill as a step that accepted nothing.
    """

    def _counts(self, reply: Reply, *names: str) -> list[int]:
        return [self.server.count(reply.fields, "metrics", "speculative_decoding", name) for name in names]

    def _find(self, prompt: list[int]) -> None:
        reply = self.server.complete(prompt[-_PROBE_PROMPT:], 2, ignore_eos=True)
        if not found(reply.fields, "metrics", "speculative_decoding"):
            raise SimlabError(
                f"{self.server.url} gives no counts of drafts. Start it with a --speculative-config, and with "
                "--per-request-spec-decode-metrics detailed."
            )
        self.k = self.server.draft_length(*self._counts(reply, "num_spec_tokens"))
        if self.method == "suffix" or (drafts_of(self.method) in (None, "copy") and self._learns(prompt)):
            raise _remembers(self.server, "suffix")

    def _learns(self, prompt: list[int]) -> bool:
        """Say whether more is accepted when a prompt that the server has never seen is sent a second time."""
        gains = []
        for _ in range(_PROBES):
            novel = random.SystemRandom().choices(range(min(max(prompt) + 1, _COMMON_IDS)), k=_PROBE_PROMPT)
            replies = [self.server.complete(novel, _PROBE_TOKENS, ignore_eos=True) for _ in range(2)]
            [first], [second] = (self._counts(reply, "num_accepted_draft_tokens") for reply in replies)
            gains.append(second - first if replies[0].tokens == replies[1].tokens else 0)
        return sum(gain > 0 for gain in gains) > 1 and sum(gains) >= _LEAST_LEARNT

    @staticmethod
    def _may_list_prefill(context: list[int]) -> bool:
        return len(context) % 8 == 1  # The cache holds whole blocks, whose size is a multiple of 8.

    def _ask(self, context: list[int], cached: bool = True) -> tuple[list[int], _Verified]:
        reply = self.server.complete(context, 2, cached)
        steps, drafted, accepted = self._counts(
            reply, "num_spec_steps", "num_draft_tokens", "num_accepted_draft_tokens"
        )
        is_unclear = (steps, accepted) == (1, 0) and not self._always_drafts and self._may_list_prefill(context)
        if is_unclear and cached:
            return self._ask(context, cached=False)
        return reply.tokens, _Verified(drafted - self.k * (steps > 1), accepted)

    def _generate(self, context: list[int], tokens: int) -> tuple[list[int], list[_Verified]]:
        reply = self.server.complete(context, tokens, not self._may_list_prefill(context))
        if len(context) == 1 or not found(reply.fields, "metrics", "speculative_decoding", "per_step_accepted"):
            return reply.tokens, []
        names = ("per_step_drafted", "per_step_accepted")
        steps = list(
            map(_Verified, *(self.server.ids(reply.fields, "metrics", "speculative_decoding", n) for n in names))
        )
        # The steps have known places only if none is left out, which the last one's cut at the budget could hide.
        cut = 1 + sum(step.accepted + 1 for step in steps) - len(reply.tokens)
        is_whole = steps and (0 <= cut <= steps[-1].accepted if self._always_drafts else cut == steps[-1].accepted)
        return reply.tokens, steps if is_whole else []


class _SglangDrafter(ServedDrafter):
    """These fields were read in SGLang's source (1.0.1), and not run."""

    server: SglangServer

    def _find(self, prompt: list[int]) -> None:
        drafter = self.server.own_drafter("its counts answer no other length")
        if not drafter.k:
            raise SimlabError(f"{self.server.url}/server_info shows no drafter. Start it with --speculative-algorithm.")
        if drafts_of(drafter.method) == "copy":
            raise _remembers(self.server, "lookup")
        self.k, self.model = drafter.k, drafter.model or None
        self.method = self.method or (drafter.method if drafter.method in METHODS else None)

    def _ask(self, context: list[int]) -> tuple[list[int], _Verified]:
        reply = self.server.complete(context, 2)
        if len(reply.tokens) < 2:
            return reply.tokens, _Verified(0, 0)
        names = ("spec_num_proposed_drafts", "spec_num_correct_drafts")
        return reply.tokens, _Verified(*(self.server.count(reply.fields, "meta_info", name) for name in names))


class _LlamaCppDrafter(ServedDrafter):
    """llama-server drafts no further than the budget, so it gets a longer one, and its stream is left after a round."""

    server: LlamaCppServer
    cure = "Start it with --spec-draft-p-min 0, and room in its context for a whole draft."

    def _find(self, prompt: list[int]) -> None:
        methods = self.server.methods(self.server.complete(prompt, 1, ignore_eos=True).fields)
        if copier := next((method for method in methods if drafts_of(method) == "copy"), None):
            raise SimlabError(
                f"{self.server.url} drafts with {copier}, whose drafts depend on its length or on earlier requests. "
                f"Record with no --drafter, and replay with --drafter {copier}."
            )
        if len(methods) != 1:
            raise SimlabError(f"{self.server.url} runs {len(methods)} drafters. Start it with one --spec-type.")
        self.method, self.k = self.method or (methods[0] if methods[0] in METHODS else None), _WALK_TOKENS
        if not (drafted := self._ask(prompt, ignore_eos=True)[1].drafted):
            raise SimlabError(f"{self.server.url} drafted nothing. {self.cure}")
        self.k = self.server.draft_length(drafted)

    def _ask(self, context: list[int], **fields: Any) -> tuple[list[int], _Verified]:
        tokens: list[int] = []
        for chunk in self.server.stream(context, self.k + 2, **fields):
            tokens += chunk.tokens
            emitted, drafted, accepted, _ = self.server.timing(chunk)
            if emitted != len(tokens):  # A token that ends within a character had no chunk, so nothing is sure.
                break
            if emitted == 2:
                return tokens, _Verified(drafted, accepted)
        return [], _Verified(0, 0)


def served_drafter(server: RemoteServer, method: str | None, depth: int, prompt: list[int]) -> ServedDrafter:
    kinds = {"vllm": _VllmDrafter, "sglang": _SglangDrafter, "llamacpp": _LlamaCppDrafter}
    if server.engine not in kinds:
        raise SimlabError(
            f"{server.url} gives no counts of drafts, so its own drafter cannot be recorded. Give the drafter's name "
            "or folder as --drafter."
        )
    return kinds[server.engine](server, method, depth, prompt)
