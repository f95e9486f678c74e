"""`simlab load` against a real llama-server with four slots, at two Poisson rates, with and without speculation.

    python benchmarks/load_llamacpp.py LLAMACPP_BIN GGUF_DIR [--minutes 10]

A machine's speed drifts, and a queue magnifies that. So the work goes in short turns. Each turn times a few steps at each
batch size, on prompts that are kept for the profile, and then sends a new draw of requests at each rate. The prediction
is of those same requests and arrivals, on a profile of all the turns. No time of the predicted requests goes into it.
"""

import argparse
import contextlib
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from common import PROMPTS, seconds
from gguf_files import smollm2

import simlab
from simlab.core.progress import while_time_allows
from simlab.engines.llamacpp.models import GgufServer, Models, ServerTokenizer
from simlab.engines.remote.streams import timed_together

SLOTS = 4
BUSY_SHARES = (0.35, 0.7)  # the two rates, as shares of the slower setting's predicted capacity
LONGEST_PROMPT_CHARS = 160  # a long prefill would leave no time for decoding
PROFILED_TOKENS = 12
LOAD = {"max_batch": SLOTS, "verification": "ragged"}  # llama.cpp pads no draft


def warmed(server: GgufServer, prompt: list[int]) -> None:
    with ThreadPoolExecutor(SLOTS) as pool:
        list(pool.map(lambda _: server.complete(prompt[-4:], 4, False, ignore_eos=True), range(SLOTS)))


def time_steps(server: GgufServer, prompt: list[int], k: int) -> dict:
    """Samples of a step's time by batch size, and under "first" of a lone first token's.

    Copies of one request stay in step, so every whole round is at that size.
    """

    def one(_: int) -> list[float]:
        rounds = timed_together(server, [prompt], PROFILED_TOKENS, ignore_eos=True)[0].steps
        return [found.ms for found in rounds if found.drafted == k]

    samples = {"first": [1000 * seconds(lambda: server.complete(prompt, 1, False)) for _ in range(2)]}
    with ThreadPoolExecutor(SLOTS) as pool:
        for size in range(SLOTS, 0, -1):
            samples[size] = [ms for own in pool.map(one, range(size)) for ms in own]
    return samples


def profile_of(turns: list[dict], k: int, average=np.mean) -> simlab.Profile:
    """A latency adds steps up, slow ones too, so it needs their mean. Prefill is a first token's time beyond a step."""

    def ms(name: str, key: int | str) -> float:
        return float(average([sample for turn in turns for sample in turn[name][key]]))

    levels = {}
    for size in range(1, SLOTS + 1):
        plain_ms, draft_ms = ms("plain", size), ms("drafter", size)
        verify_ms = max(ms("drafting", size) - k * draft_ms, plain_ms)
        levels[size] = {"target_ms": plain_ms, "draft_ms": draft_ms, "verify_ms": {k + 1: verify_ms}}
    tokens = np.mean([turn["prompt_tokens"] for turn in turns])
    plain_ms, both_ms = (max(ms(name, "first") - ms("plain", 1), 0.0) / tokens for name in ("plain", "drafting"))
    prefill = {"prefill_token_ms": plain_ms, "draft_prefill_token_ms": max(both_ms - plain_ms, 0.0)}
    return simlab.Profile(**levels.pop(1), **prefill, batch=levels, basis="measured", engine="llamacpp")


def mean_latency_ms(server: GgufServer, plan: pd.DataFrame, prompts: dict[str, list[int]]) -> float:
    """Send each request of a prediction at its time, and time it as its client would."""
    began = time.perf_counter()

    def send(request) -> float:
        due = began + request.arrival_ms / 1000
        time.sleep(max(due - time.perf_counter(), 0))
        server.complete(prompts[request.id], request.tokens, False, ignore_eos=True)
        return 1000 * (time.perf_counter() - due)

    with ThreadPoolExecutor(len(plan)) as pool:
        return float(np.mean(list(pool.map(send, plan.itertuples()))))


def print_errors(trace: simlab.Trace, measured: dict, turns: list[dict], k: int) -> None:
    """`measured` has, for each rate and policy, each run's options and its mean latency."""

    def predicted_ms(profile: simlab.Profile, key: tuple) -> np.ndarray:
        runs = (simlab.load(trace, key[1], profile, **options) for options, _ in measured[key])
        return np.array([run.summary["mean_latency_ms"] for run in runs])

    def errors(profile: simlab.Profile) -> np.ndarray:
        return np.array([predicted_ms(profile, key).mean() / real_ms[key].mean() - 1 for key in measured])

    real_ms, whole = {key: np.array([ms for _, ms in runs]) for key, runs in measured.items()}, profile_of(turns, k)
    print("| Requests a second | Policy | Requests | Predicted | Measured | Error | Noise |\n" + "|---" * 7 + "|")
    for key, error in zip(measured, errors(whole)):
        own_ms, requests = predicted_ms(whole, key), sum(options["requests"] for options, _ in measured[key])
        ratios = real_ms[key] / own_ms
        print(
            f"| {key[0]:.2f} | `{key[1]}` | {requests} | {own_ms.mean():,.0f} ms | {real_ms[key].mean():,.0f} ms | "
            f"{error:+.1%} | {ratios.std(ddof=1) / ratios.mean() / len(ratios) ** 0.5:.1%} |"
        )
    alone = np.array([errors(profile_of([turn], k)) for turn in turns])
    print(
        f"\nThe error in mean latency is {np.abs(errors(whole)).mean():.1%} on average. The noise is the standard error "
        f"of {len(turns) - 1} runs.\nWith the medians of the steps, the errors are "
        f"{', '.join(f'{error:+.1%}' for error in errors(profile_of(turns, k, np.median)))}.\nWith a profile of one turn "
        f"alone, the error is {np.abs(alone).mean():.1%} on average, and {np.abs(alone).mean(axis=1).max():.1%} for the "
        f"worst turn.\n{whole.model_dump(exclude_defaults=True)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llamacpp")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--target", default="360M")
    parser.add_argument("--server-flags", default="-t 2 -c 1024 --kv-unified")
    parser.add_argument("--k", default=3, type=int)
    parser.add_argument("--prompts", default=6, type=int)
    parser.add_argument("--tokens", default=32, type=int)
    parser.add_argument("--requests", default=6, type=int, help="In each run.")
    parser.add_argument("--minutes", default=12, type=float, help="In all. There are as many turns as fit.")
    given = parser.parse_args()
    end_s, files = time.monotonic() + 60 * given.minutes, [smollm2(size, given.gguf) for size in (given.target, "135M")]
    texts = [str(p.content) for p in simlab.read_prompts(PROMPTS) if len(str(p.content)) <= LONGEST_PROMPT_CHARS]
    recording = {"llamacpp": given.llamacpp, "server_flags": given.server_flags, "max_new_tokens": given.tokens}
    trace = simlab.record_gguf(*files, texts[: given.prompts], depth=given.k, **recording)
    prompts = {request["id"]: request["prompt"] for request in trace.requests()}
    models = Models(*files, given.llamacpp, f"{given.server_flags} -np {SLOTS}")
    policies = {"plain": "static:k=0", "drafting": f"static:k={given.k}"}
    starts = {"plain": models.serve(), "drafting": models.serve(models.settings_at(given.k))}
    turns, rates, measured = [], [], defaultdict(list)

    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(own) for name, own in (starts | {"drafter": models.serve_drafter()}).items()
        }
        tokenizer = ServerTokenizer(servers["plain"], models.target)
        chats = ([{"role": "user", "content": text}] for text in texts[-2:])
        kept = [tokenizer.encode(tokenizer.apply_chat_template(chat, False, True)) for chat in chats]
        for server in servers.values():
            warmed(server, kept[0])
        for turn in while_time_allows(1000, end_s):
            prompt = kept[turn % len(kept)]
            turns.append({"prompt_tokens": len(prompt)})
            for name in list(servers)[:: -1 if turn % 2 else 1]:
                turns[-1][name] = time_steps(servers[name], prompt, given.k * (name == "drafting"))
                for place, rate in enumerate(rates if name in policies else ()):
                    options = {"rate": rate, "requests": given.requests, "seeds": 1, "seed": 2 * turn + place, **LOAD}
                    plan = simlab.load(trace, policies[name], profile_of(turns[:1], given.k), **options).requests
                    measured[rate, policies[name]].append((options, mean_latency_ms(servers[name], plan, prompts)))
            if not rates:  # the first turn only sets them
                table = simlab.sweep_load(trace, list(policies.values()), profile_of(turns, given.k), rate=0.01, **LOAD)
                rates = [share * table["capacity_req_s"].min() for share in BUSY_SHARES]

    print(f"\nllama.cpp {models.build.version}: {models.command(models.settings_at(given.k))}\n")
    print_errors(trace, dict(sorted(measured.items())), turns, given.k)


if __name__ == "__main__":
    main()
