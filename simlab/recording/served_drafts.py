"""A draft model's spine and branches, from a llama-server that runs that model alone."""

import math
from typing import Any

from simlab.engines.llamacpp.process import Refused, Server
from simlab.recording.plan import Item

_COLUMNS = ("draft", "confidence", "top10_mass")
_GREEDY = {"cache_prompt": True, "n_probs": 10, "samplers": ["top_k"], "top_k": 1}  # as llama.cpp drafts
_SURE_BIAS = 1000
Guess = tuple[int, float, float]  # a value for each of _COLUMNS


def _guess(entry: dict[str, Any]) -> Guess:
    top = entry["top_logprobs"]
    odds = [math.exp(item["logprob"]) for item in top]
    return top[0]["id"], min(odds[0], 1.0), min(sum(odds), 1.0)


class ServedDraftModel:
    """Asks a server that runs the draft model what it would draft."""

    def __init__(self, server: Server, letter: int) -> None:
        self._server, self._letter = server, letter

    def _some(self, context: list[int], most: int) -> list[Guess]:
        """One token or more.

        The server stops at an EOS. It lists no odds for a token that ends within a character, and refuses a text that
        begins within one.
        """
        try:
            reply = self._server.complete(context, most, **_GREEDY)
        except Refused:
            reply = {"tokens": []}
        guesses = []
        for token, entry in zip(reply["tokens"], reply.get("completion_probabilities") or ()):
            if entry["id"] != token:
                break
            guesses.append(_guess(entry))
            if guesses[-1][0] != token:  # a tie, or a flag that bans a token
                break
        if guesses:
            return guesses
        # The odds that it lists are from before any bias, so they can be had by forcing a plain letter.
        forced = self._server.complete(context, 1, logit_bias=[[self._letter, _SURE_BIAS]], **_GREEDY)
        return [_guess(forced["completion_probabilities"][0])]

    def after(self, context: list[int], begun: list[Guess], count: int) -> list[Guess]:
        """Its first `count` tokens after `context`, of which `begun` are known."""
        guesses = begun[:count]
        while len(guesses) < count:
            guesses += self._some(context + [guess[0] for guess in guesses], count - len(guesses))
        return guesses[:count]

    def record(self, item: Item, depth: int, max_new_tokens: int) -> dict[str, Any]:
        """Its own text follows the output up to a wrong token, and from there on is that position's branch.

        llama.cpp drafts on behind an EOS, so a final one has a branch even if it is right.
        """
        spine: list[Guess] = []
        branches: dict[str, Any] = {}
        ahead: list[Guess] = []
        for at, token in enumerate(item.output):
            context, reach = item.prompt + item.output[:at], max(min(depth, max_new_tokens - at - 1), 1)
            ahead = ahead or self._some(context, reach)
            spine.append(ahead[0])
            if ahead[0][0] == token and (at + 1 < len(item.output) or reach == 1):
                ahead = ahead[1:]
            else:
                branches[str(at)], ahead = _columns(self.after(context, ahead, reach)[1:]), []
        return _columns(spine) | {"branches": branches}


def _columns(guesses: list[Guess]) -> dict[str, Any]:
    return {name: [guess[index] for guess in guesses] for index, name in enumerate(_COLUMNS)}
