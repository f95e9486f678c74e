"""Replay against the live decoder: a setting of every policy, and the comparisons."""

from conftest import check_tokens, counts_of, rounds_of
from reference import random_profile
from scipy import stats

import simlab

SPECS = [
    "static:k=0", "static:k=4", "confidence:threshold=0.6", "heuristic:start=1", "hf-adaptive:threshold=0.5",
    "llamacpp:p_min=0.5,min=2", "entropy:threshold=1.1", "failfast:threshold=0.5,step=3,max=9", "product",
    "failfast:threshold=0.6,step=4,reuse=1", "draft-verify:threshold=0.5", "cost-aware", "oracle:max=8",
    "vllm-schedule", "sglang-adaptive", "adaedl", "gammatune", "bandit:max=4", "disco:weights=2;1;0;0;0;0", "calibrated:newest=2;1;0;0;0;0,following=1;0;0;0;0;0",
]  # fmt: skip
TOKENS = 30
PROFILE = random_profile(3, dips=False)


def both_ways(pair, trace, spec):
    """The live rounds, once they are found equal to replay's."""
    policy, rounds = simlab.parse_policy(spec), []
    result = simlab.replay(trace, policy, PROFILE, **pair.decoding)
    pair.forget()
    for request in trace.requests():
        run = pair.decode(request["id"], request["prompt"], policy, TOKENS, PROFILE)
        assert run.tokens == request["output"]
        rounds += [(len(request["prompt"]), item) for item in run.rounds]
    assert result.summary["fidelity"] == "exact"
    assert rounds_of(result) == counts_of(item for _, item in rounds)
    unknown = check_tokens(result, [item for _, item in rounds])
    assert not unknown or pair.decoding.get("schedule") == "async"  # which drafts past the output's end
    return rounds


def homogeneous(first, second):
    """The p-value that two tallies come from one distribution, with rare outcomes pooled."""
    common = [key for key in first | second if first[key] + second[key] >= 20]
    table = [
        [tally[key] for key in common] + [1 + tally.total() - sum(tally[key] for key in common)]
        for tally in (first, second)
    ]
    return stats.chi2_contingency(table).pvalue
