"""The simulation of settings under traffic, for one trace on one machine."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from simlab.core.errors import SimlabError, Unanswerable
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import FIGURE, HIGH, LOW, Conditions
from simlab.policies import Policy, Setting, Static
from simlab.policies.fitting import folds_of, needs_fit
from simlab.policies.traits import fitted_copies, is_plain, is_replayed, traits
from simlab.simulation.counts import DRAFTED, EMITTED, LOG_COLUMNS, Costs
from simlab.simulation.options import Options
from simlab.simulation.prices import Charges, Prices, charges_for
from simlab.simulation.replaying.binding import classes_to_compile
from simlab.simulation.replaying.imputation import DRAWS, LogModel, fit_log, imputed_replayers, model_error
from simlab.simulation.replaying.replayer import Replayer, can_compile
from simlab.simulation.serving.cache import reserved_tokens, room_in_cache
from simlab.simulation.serving.metrics import ServerRun, measured
from simlab.simulation.serving.server import NO_LIMIT, Server, ServerPrices, new_server, serve_logged
from simlab.simulation.serving.stepping import serve, serve_stepping
from simlab.simulation.serving.traffic import Traffic
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.scoring import Scorer
from simlab.traces import RowGroup, Trace
from simlab.traces.row_group import prompt_keys

MOST_TOKENS = 2**21  # A trace with more output tokens is sampled, which bounds the memory that its drafts take.


class Sample:
    """The requests to serve. `rows` are the trace's requests in a seeded order, cut off at `MOST_TOKENS`."""

    def __init__(self, trace: Trace, seed: int) -> None:
        self.trace = trace
        self._row_group: RowGroup | None = None
        ids, checksums, tokens = [], [], []
        for part in trace.outlines():
            prompts, outputs = part["prompt"], part["output"]
            for row in range(len(part)):
                checksums.append(zlib.crc32(outputs.row(row).data, zlib.crc32(prompts.row(row).data)))
            ids += part.ids
            tokens.append(part.tokens)
        by_content = sorted(range(len(ids)), key=lambda row: (checksums[row], ids[row]))
        rows = np.random.default_rng(seed).permutation(by_content)
        self.rows = rows[: max(int(np.searchsorted(np.concatenate(tokens)[rows].cumsum(), MOST_TOKENS, "right")), 1)]

    def row_group(self, columns: list[str]) -> RowGroup:
        """Return the whole sample as one row group, with at least these columns."""
        held = self._row_group.table.schema.names if self._row_group else []
        if self._row_group is None or not set(columns) <= set(held):
            chosen, parts, first = np.isin(np.arange(len(self.trace)), self.rows), [], 0
            for part in self.trace.row_groups(list(dict.fromkeys([*held, *columns]))):
                parts.append(part.table.filter(pa.array(chosen[first : first + len(part)])))
                first += len(part)
            table, source, rows = pa.concat_tables(parts), self.trace.source, self.rows
            table = table.take(np.argsort(np.argsort(rows))).combine_chunks()
            self._row_group = RowGroup(self.trace.header, table, lambda row: f"{source}, row {rows[row] + 1}")
        return self._row_group


class _SizePrices(NamedTuple):
    costs: Costs
    weights: np.ndarray  # [3 ends, counts]: these allow for the plain step's range too.
    is_unsure: bool


class PricesByBatchSize:
    """One profile's prices at every batch size that a server may reach. Each size is worked out once."""

    def __init__(self, profile: Profile, conditions: Conditions) -> None:
        self.profile, self._conditions = profile, conditions
        self._sizes: dict[Charges, list[_SizePrices]] = {}
        self._weights: dict[tuple[Charges, int], np.ndarray] = {}
        self._lone = cache(partial(self.at, size=1))

    def at(self, charges: Charges, size: int) -> Prices:
        return Prices([self.profile], charges, self._conditions._replace(batch_size=max(size, 1)))

    def _up_to(self, charges: Charges, slots: int) -> list[_SizePrices]:
        """Return the prices, indexed by batch size. The item for size 0 is only a placeholder."""
        sizes = self._sizes.setdefault(charges, [])
        if len(sizes) <= slots:
            self.at(charges, slots)  # A refusal should name the batch that was asked for.
        for size in range(len(sizes), slots + 1):
            prices = self.at(charges, size)
            plain_ms = prices.passes[0].plain_ms
            weights = (prices.with_ends.total * plain_ms / plain_ms[FIGURE]).T
            sizes.append(_SizePrices(prices.costs(), weights, bool((weights != weights[FIGURE]).any())))
        return sizes[: slots + 1]

    def costs(self, charges: Charges, slots: int) -> list[Costs]:
        return [size.costs for size in self._up_to(charges, slots)]

    def _prefill_ms(self, charges: Charges, end: int) -> list[float]:
        """Return the prefill's fixed time, and that of each token."""
        fixed_ms, one_ms = np.sum(self._lone(charges).prefill_ms(np.array([0, 1]), end), 0)[:, 0].tolist()
        return [fixed_ms, one_ms - fixed_ms]

    def is_unsure(self, charges: Charges, slots: int) -> bool:
        """Return whether any of these prices has a range."""
        is_prefill_unsure = self._prefill_ms(charges, LOW) != self._prefill_ms(charges, HIGH)
        return is_prefill_unsure or any(size.is_unsure for size in self._up_to(charges, slots))

    def for_server(self, charges: Charges, traffic: Traffic, ragged: bool, end: int) -> ServerPrices:
        if len(self._weights.get((charges, end), ())) <= traffic.slots:
            self._weights[charges, end] = np.array([size.weights[end] for size in self._up_to(charges, traffic.slots)])
        fixed_ms, token_ms = self._prefill_ms(charges, end)
        chunk, room = int(traffic.prefill_chunk or NO_LIMIT), room_in_cache(self.profile, charges, traffic, end)
        return ServerPrices(self._weights[charges, end], fixed_ms, token_ms, chunk, ragged, False, 1.0, room, 0)


PLAIN = Static(k=0)
_NOT_UNDER_LOAD = {
    "batch_size": "The batch follows from --concurrency or --rate, up to --max-batch.",
    "schedule": "A step drafts and then verifies, on one device.",
}
_CAPACITY_TURNS, _WARM_TURNS, _CAPACITY_REQUESTS = 16, 4, 2000
# Serving a token takes Python several times as long as replaying it does, and one question has several runs.
_STEPPING_WORK = 10


class LoadJob(Job):
    steps_batches = True

    def follows_load(self, setting: Setting) -> bool:
        """Return whether the setting's rounds depend on the other requests in a step, as the batch's costs do."""
        behaviour = traits(setting)
        return behaviour.sees_batch or behaviour.asks_costs or behaviour.shares_budget

    def has_own_loop(self, setting: Setting) -> bool:
        return self.follows_load(setting) or traits(setting).learns

    def refusal(self, setting: Setting) -> str | None:
        if traits(setting).planned:
            return "it plans each request alone, which bounds nothing under load."
        if cause := super().refusal(setting):
            return cause
        if self.follows_load(setting) and not self.drafter.has_table:
            return (
                f"its rounds depend on the batch, and '{self.drafter.spec}' is replayed for one request at a time. "
                "Use a policy that reads neither the batch nor costs, or a recorded drafter or lookup alone."
            )
        return None


class _RoundSource(NamedTuple):
    """Each request's output length under one setting, and the function that serves them. A log has one per draw."""

    tokens: np.ndarray
    serve: Callable[[Server], None]


class Runs(NamedTuple):
    """The runs of a setting under some traffic, one for each seed."""

    central: list[ServerRun]
    plain: list[ServerRun]  # These have the same requests and arrivals, with no speculation.
    # The first run is made again with all that is unsure at its best and at its worst, each beside its plain run.
    ends: list[tuple[ServerRun, ServerRun]]


class Simulator:
    """A server for one trace and one profile. A user's policy may raise `Retrace` from any call."""

    def __init__(self, trace: Trace, profile: Profile, options: Options) -> None:
        for name, instead in _NOT_UNDER_LOAD.items():
            if getattr(options, name) != getattr(Options, name):
                raise SimlabError(f"--{name.replace('_', '-')} does not go with load. {instead}")
        self.trace, self.profile, self.options = trace, profile, replace(options, shuffle=True)
        self.job, self.sample = LoadJob(trace.header, self.options, [profile], trace), Sample(trace, options.seed)
        self.prices = PricesByBatchSize(profile, self.job.conditions)
        self._sources: tuple[Setting | None, list[_RoundSource]] = None, []  # Only the latest setting's are kept.
        self._plain: dict[Any, Any] = {}
        self.prompt_tokens = options.priced_prompts(self.sample.row_group(trace.form.request_columns)["prompt"].sizes)

    def check(self, setting: Setting) -> None:
        """Refuse a setting that the trace cannot answer under load."""
        if not is_plain(setting):
            self.job.check(setting, self.trace.source)

    def _stepping(self, setting: Policy, replayer: Replayer, server: Server) -> None:
        policies, folds = [setting], np.zeros(len(replayer.row_group), np.int64)
        if needs_fit(setting) and (fitted := folds_of(setting)):
            policies = fitted_copies(setting)  # type: ignore[assignment]
            folds[:] = [fitted.fold_of.get(key, 0) for key in prompt_keys(replayer.row_group).tolist()]
        charges = charges_for(self.job.drafter, setting)
        costs = self.prices.costs(charges, len(server.order)) if traits(setting).asks_costs else []
        is_compiled = can_compile(setting, self.job.drafter, self.options) and bool(
            classes_to_compile([setting], _STEPPING_WORK * int(server.tokens.sum()), (), serve)
        )
        serve_stepping(server, policies, folds, replayer, costs, is_compiled)

    def _new_sources(self, setting: Setting, count: int) -> Iterator[_RoundSource]:
        job, seed = self.job, self.options.seed
        row_group = self.sample.row_group(job.columns_for([setting]))
        scorer, replayers = Scorer(job, row_group, 0), [job.replayer(row_group)]
        if job.drafter.traits.is_log and is_replayed(setting):
            job.fit = job.fit if isinstance(job.fit, LogModel) else fit_log(self.trace.shuffled(seed), seed)
            replayers = imputed_replayers(replayers[0], job.fit, [seed], bool(traits(setting).signals), count)
        elif is_plain(setting):
            yield _RoundSource(row_group.tokens, partial(serve_logged, rounds=None))
            return
        steps = job.drafter.has_table and job.has_own_loop(setting)
        for replayer in replayers:
            if steps and isinstance(setting, Policy) and (folds_of(setting) or not needs_fit(setting)):
                if not traits(setting).shares_budget and traits(setting).obstacle:
                    replayer.check_repeats(setting, job.prices(setting).costs())
                yield _RoundSource(np.diff(replayer.table.offsets), partial(self._stepping, setting, replayer))
            else:  # No other request can change the setting's rounds, so they are replayed once.
                job.expect([setting], int(row_group.tokens.sum()))
                rounds = scorer.rounds(setting, 0, replayer if job.fit else None)
                tokens = np.add.reduceat(rounds.log[:, EMITTED], rounds.offsets[:-1], dtype=np.int64)
                yield _RoundSource(tokens, partial(serve_logged, rounds=rounds))

    def _source(self, setting: Setting, traffic: Traffic, run: int) -> _RoundSource:
        if self._sources[0] is not setting:
            self._sources = setting, list(self._new_sources(setting, min(traffic.runs, DRAWS)))
        return self._sources[1][run % len(self._sources[1])]

    def _served(
        self, setting: Setting, source: _RoundSource, traffic: Traffic, run: int, end: int = FIGURE, **changes: Any
    ) -> Server:
        if traffic.slots > 1 and not self.options.can_batch:
            raise SimlabError(f"{self.options.engine} speculates for one request at a time. Give --max-batch 1.")
        if traffic.lengths and not is_plain(setting) and self.job.drafter.has_table and self.job.has_own_loop(setting):
            raise Unanswerable(
                f"'{setting.spec}' decides step by step, so it needs the trace's own lengths. Give --rate and "
                "--cache-tokens in place of --traffic."
            )
        ragged = self.options.is_ragged or traits(setting).shares_budget
        pricing = self.prices.for_server(charges_for(self.job.drafter, setting), traffic, ragged, end)._replace(
            **changes
        )
        picks, arrival_ms = traffic.draw(np.flatnonzero(source.tokens), self.options.seed, run)
        sizes = traffic.sizes((self.prompt_tokens, source.tokens), picks, self.options.seed, run)
        pricing = pricing._replace(reserved_tokens=reserved_tokens(setting, self.job.drafter.traits.longest))
        if (largest := int(np.add(*sizes).max()) + pricing.reserved_tokens) > pricing.cache_tokens:
            raise Unanswerable(
                f"Under '{setting.spec}' the cache holds {max(pricing.cache_tokens, 0):,} tokens, but one request "
                f"needs {largest:,}. Give a larger --cache-tokens, or a smaller drafter."
            )
        server = new_server(pricing, traffic.slots, picks, sizes, arrival_ms)
        source.serve(server)
        return server

    def _for_plain(self, source: _RoundSource, key: tuple[Any, ...], work: Callable[..., Any]) -> Any:
        """Return what `work` gives for plain decoding of the same tokens. It is cached, as every setting needs it."""
        key = (hash(source.tokens.tobytes()), *key)
        if key not in self._plain:
            self._plain[key] = work(PLAIN, _RoundSource(source.tokens, partial(serve_logged, rounds=None)))
        return self._plain[key]

    def server(self, setting: Setting, traffic: Traffic, run: int = 0, end: int = FIGURE) -> Server:
        """Return the server after one run, at one end of the prices' range."""
        return self._served(setting, self._source(setting, traffic, run), traffic, run, end)

    def is_unsure(self, setting: Setting, traffic: Traffic) -> bool:
        charges = charges_for(self.job.drafter, setting)
        sizes = {
            room_in_cache(self.profile, charges._replace(plain=traffic.cache_is_shared), traffic, end)
            for end in (LOW, HIGH)
        }
        return len(sizes) > 1 or self.prices.is_unsure(charges, traffic.slots)

    def _model_error(self, setting: Setting, server: Server) -> tuple[float, float]:
        if not (self.job.drafter.traits.is_log and is_replayed(setting)):
            return 0.0, 0.0
        kinds = np.zeros((len(server.by_emitted), LOG_COLUMNS), np.int64)
        kinds[:, EMITTED], kinds[:, DRAFTED] = np.arange(len(kinds)), server.state["drafted"]
        return model_error(self.job.header, kinds, server.by_emitted)

    def _pair(
        self, setting: Setting, traffic: Traffic, run: int, end: int, **changes: Any
    ) -> tuple[Server | None, ServerRun]:
        """Return the server after a run of the setting, or None for plain decoding, and the plain run beside it."""
        source = self._source(setting, traffic, run)

        def once(setting: Setting, source: _RoundSource) -> ServerRun:
            return measured(self._served(setting, source, traffic, run, end))

        plain = self._for_plain(source, (traffic, run, end), once)
        return None if is_plain(setting) else self._served(setting, source, traffic, run, end, **changes), plain

    def runs(self, setting: Setting, traffic: Traffic) -> Runs:
        runs, below, above = Runs([], [], []), 0.0, 0.0
        for run in range(traffic.runs):
            server, plain = self._pair(setting, traffic, run, FIGURE)
            runs.central.append(measured(server) if server else plain)
            runs.plain.append(plain)
            if server and not run:
                below, above = self._model_error(setting, server)
        if below or above or runs.central[0].counts["open_rounds"] or self.is_unsure(setting, traffic):
            ends: dict[int, dict[str, Any]] = {LOW: {"scale": 1 - below, "shortest": True}, HIGH: {"scale": 1 + above}}
            for end, changes in ends.items():
                server, plain = self._pair(setting, traffic, 0, end, **changes)
                runs.ends.append((measured(server) if server else plain, plain))
        return runs

    def capacities(self, setting: Setting, traffic: Traffic, end: int = FIGURE) -> tuple[float, float]:
        """Return the requests a second that the server takes from an endless queue, with and without speculation.

        The rate is timed over whole turns of the slots, once they have drifted apart.
        """
        slots, source = traffic.slots, self._source(setting, traffic, 0)
        first = _WARM_TURNS * slots
        count = slots * max(_CAPACITY_TURNS, -(-max(_CAPACITY_REQUESTS, len(source.tokens)) // slots))
        full = traffic.saturated(slots, requests=first + count + 1)

        def capacity(setting: Setting, source: _RoundSource) -> float:
            admitted_ms = self._served(setting, source, full, 0, end).admitted_ms
            return float(1000 * count / (admitted_ms[-1] - admitted_ms[first]))

        plain = self._for_plain(source, (full, end), capacity)
        return plain if is_plain(setting) else capacity(setting, source), plain
