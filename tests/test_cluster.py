"""A sweep on a Dask cluster gives the rows of a local one. All the cases share two worker processes."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from conftest import A6000
from ngram_rules import edited_requests
from reference import drafter_traces, random_trace

import simlab
from simlab.policies import BUILT_IN
from simlab.simulation.sweeps import ladders
from simlab.traces import encode

distributed = pytest.importorskip("distributed")

OWN = """
import os, pathlib, random, time
import simlab

class Slow(simlab.Policy):
    max = 4

    def reset(self):
        pathlib.Path(__file__).with_name(f"pid-{os.getpid()}").touch()
        time.sleep(0.02)

    def stop(self, draft):
        return draft.confidence < 0.3

def unsure(token):
    return token.entropy > 1

class Learns(simlab.Policy):
    '''It also draws random numbers, and reads a signal that shows only as it runs.'''
    seen = simlab.memory({})

    def limit(self, draft):
        return 1 + self.seen.get(draft.start, 0) % 4 + random.randrange(3)

    def stop(self, draft):
        return unsure(draft)

    def update(self, draft):
        self.seen[draft.start] = self.seen.get(draft.start, 0) + draft.accepted

class Fitted(simlab.Policy):
    max = 6

    def fit(self, tokens):
        self.table = {"least": tokens["confidence"][tokens["accepted"]].quantile(0.3)}

    def stop(self, draft):
        return draft.confidence < self.table["least"]

class Bigram:
    remembers = True

    def __init__(self, length=2):
        self.length, self.after = length, {}

    def propose(self, history):
        return self.after.get(history[-1], [])[: self.length]

    def finish(self, history):
        self.after |= {token: history[at + 1 : at + 5] for at, token in enumerate(history)}

def echo(history):
    return history[history.index(history[-1]) + 1 :][:4]
"""


@pytest.fixture(scope="module")
def address():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(encode, "GROUP_TOKENS", 100)


@pytest.fixture
def own(write):
    return write("my.py", OWN)


def same_rows(address, trace, policies, **options):
    """The rows, once they and their notes are found to be the same on the cluster."""
    # The local sweep comes first, so that the workers find its machine code on disk.
    local, remote = (simlab.sweep(trace, policies, A6000, scheduler=where, **options) for where in (None, address))
    pd.testing.assert_frame_equal(remote, local, check_exact=True)
    assert remote.attrs == local.attrs and (remote["accepted"] > 0).any()
    return remote


@pytest.mark.compiled
def test_machine_code_and_a_ladder(address, monkeypatch):
    monkeypatch.setattr(ladders, "_LEAST_WORK", 0)
    assert (
        len(same_rows(address, random_trace(0, count=12), ["heuristic", "llamacpp:p_min=0.1..0.9..0.1,max=2/5"])) == 19
    )


@pytest.mark.parametrize("batch_size", [1, 8])
def test_every_built_in_policy(address, batch_size):
    trace = random_trace(0, count=12)
    table = same_rows(address, trace, list(BUILT_IN), batch_size=batch_size, skip_unanswerable=True)
    left_out = {"recorded", "tree", "vllm-adaptive", *["oracle"] * (batch_size > 1)}
    assert set(table["family"]) == BUILT_IN.keys() - left_out and trace.row_group_count > 1


def test_a_policy_that_needs_a_whole_batch_is_refused(address, live):
    with pytest.raises(simlab.Unanswerable, match="only `simlab load` runs"):
        simlab.sweep(live, "vllm-adaptive", A6000, scheduler=address)


def test_own_policies_that_learn_or_are_fitted(address, own):
    trace = random_trace(1, count=12)
    fitted = simlab.fit(random_trace(2), f"{own}:Fitted:max=3")
    assert len(same_rows(address, trace, [f"{own}:Learns", f"{own}:Fitted", fitted], seed=3)) == 3


def test_a_head_with_its_trees_a_block_drafter_and_two_devices(address):
    specs = ["static:k=2/4", "tree:topk=4,steps=5,nodes=3/7", "tree:topk=2,steps=3,nodes=4", "oracle:max=8"]
    same_rows(address, "smollm2-135m-eagle3", specs)
    same_rows(address, "gpt2-roberta", "static:k=4/9")
    same_rows(address, random_trace(0, count=12), "static:k=2/3", schedule="async")


@pytest.mark.parametrize(
    "drafter",
    [
        "lookup:ngram=2/3,match=latest,pad=1",
        "ngram-simple:n=2,m=8",
        "ngram-map-k:n=2,m=8",
        "ngram-mod:match=2,min=1",
        "suffix",
        "{own}:Bigram:length=2/3",
        "{own}:echo",
        "ngram-mod:match=9,min=1+{own}:Bigram",
    ],
)
def test_drafters_with_no_model(address, own, drafter):
    header, requests = edited_requests(2)
    trace = simlab.Trace.from_requests(header, requests[:5])
    assert trace.row_group_count > 1
    same_rows(address, trace, "static:k=2/7", drafter=drafter.format(own=own))


def test_a_stack_over_a_model_and_a_drafter_that_is_an_object(address):
    class Repeats:
        def propose(self, history):
            return history[-2:] if history[-1] == 3 else []

    same_rows(address, random_trace(3, count=12), "confidence:max=5", drafter=simlab.Stack(Repeats(), "recorded:max=3"))


def test_grids_of_costs_and_acceptances_and_a_ranking_of_drafters(address):
    same_rows(address, random_trace(0, count=12), "confidence:max=3", draft_ms=[1, 3], acceptance=[0.5, 0.9])
    traces = list(drafter_traces().values())
    assert same_rows(address, traces, "static:k=2")["speedup_in_math"].notna().all()

    class Picks(simlab.Policy):
        max = 2

        def pick_drafter(self, draft):
            return draft.start % 2

    same_rows(address, traces[0], Picks, drafter="lookup+recorded")
    with pytest.raises(simlab.SimlabError, match="Leave out --scheduler"):
        simlab.sweep(traces, Picks, A6000, scheduler=address)


def test_what_cannot_reach_a_worker_is_named(address, live, write):
    write("only_here.py", "def length():\n    return 2\n")
    path = write("my.py", "from only_here import length\n\ndef twice(history):\n    return history[-length():]\n")
    with pytest.raises(simlab.SimlabError, match="worker of the cluster lacks.*'only_here'"):
        simlab.sweep(live, "static", A6000, drafter=str(path), scheduler=address)

    class Locked(simlab.Policy):
        max, lock = 2, threading.Lock()

    with pytest.raises(simlab.SimlabError, match="cannot go to a cluster"):
        simlab.sweep(live, Locked, A6000, scheduler=address)


@pytest.mark.compiled
def test_a_scheduler_in_this_process_leaves_a_policy_reading_its_own_globals(address, live):
    lengths = [2]

    class Refitted(simlab.Policy):
        def limit(self, draft):
            return lengths[0]

    for lengths[0] in (2, 5):
        table = simlab.sweep(live, Refitted, A6000, compiled=False, scheduler=address)
        assert table["longest_drafted"].item() == lengths[0]


def test_a_lost_workers_share_is_done_again(address, own):
    trace, specs = random_trace(0, count=40), f"{own}:Slow:max=2..4"
    command = [Path(sys.executable).with_name("dask"), "worker", address, "--nthreads", "1", "--no-nanny"]
    command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as victim, ThreadPoolExecutor(1) as thread:
        try:
            with distributed.Client(address) as client:
                client.wait_for_workers(3, timeout=120)
            remote = thread.submit(simlab.sweep, trace, specs, A6000, scheduler=address)
            while not own.with_name(f"pid-{victim.pid}").exists():  # the sweep cannot end while it holds a share
                assert not remote.done(), remote.result()
                time.sleep(0.005)
        finally:
            victim.kill()
        table = remote.result(timeout=300)
    pd.testing.assert_frame_equal(table, simlab.sweep(trace, specs, A6000), check_exact=True)
