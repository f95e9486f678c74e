"""One run, of 100 drafts of 3 tokens, in each form in which vLLM reports it."""

BENCH = """============ Serving Benchmark Result ============
Maximum request concurrency:             1
Mean TPOT (ms):                          {tpot}
Mean ITL (ms):                           30.00
"""
SPECULATION = """Acceptance length:                       2.50
Drafts:                                  100
Draft tokens:                            300
Accepted tokens:                         150
Per-position acceptance (%):
  Position 0:                            70.00
  Position 1:                            48.00
  Position 2:                            32.00
"""
LOAD = "INFO Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {} tokens/s, Running: 1 reqs\n"
WINDOW = (
    "\x1b[0;36m(APIServer)\x1b[0;0m INFO SpecDecoding metrics: Mean acceptance length: 2.5, Accepted: {} tokens, "
    "Drafted: {} tokens, Per-position acceptance rate: {}, Avg Draft acceptance rate: 50.0%\n"
)
SERVER = (
    LOAD.format(3.0)
    + WINDOW.format(6, 60, "0.300, 0.000, 0.000")
    + LOAD.format(93.3)
    + WINDOW.format(144, 240, "0.800, 0.600, 0.400")
)
PAGE = "".join(
    f'vllm:spec_decode_num_{name}{{engine="0"{label}}} {value}\n'
    for name, label, value in [
        ("drafts_total", "", 100.0), ("drafts_created", "", 1.7e9), ("draft_tokens_total", "", 300), ("accepted_tokens_total", "", 150),
        *(("accepted_tokens_per_pos_total", f',position="{i}"', n) for i, n in ((2, 32), (0, 70), (1, 48))),
    ]
)  # fmt: skip
RESULT = {
    "mean_tpot_ms": 12, "spec_decode_num_drafts": 100, "spec_decode_draft_tokens": 300, "spec_decode_accepted_tokens": 150,
    "spec_decode_per_position_acceptance_rates": [0.7, 0.48, 0.32], "model_id": "big",
}  # fmt: skip
