"""The profiles that the tests of load share."""

import simlab

A100 = "a100-vllm-llama3.1-8b-eagle3"
PREFILL = {"prefill_ms": 3.0, "prefill_token_ms": 0.7, "draft_prefill_token_ms": 0.1}
SERVER = simlab.Profile(
    draft_ms=1.0,
    target_ms=10.0,
    verify_ms={2: 10.5, 8: 16.0},
    round_overhead_ms=0.4,
    context_tokens=10.0,
    verify_context_ms=0.02,
    draft_context_ms=0.001,
    batch={4: {"draft_ms": 1.2, "target_ms": 12.0, "verify_ms": {2: 15.0, 4: 24.0}}},
    **PREFILL,
)


def times_of(result):
    return result.requests[["ttft_ms", "latency_ms"]].to_numpy()
