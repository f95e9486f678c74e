# The public API. Type checkers read this file, and `__init__.py` loads each name from where this file says.

from . import plots as plots
from .advice.advise import Advice as Advice, advise as advise
from .advice.estimate import estimate as estimate
from .advice.recommend import recommend as recommend
from .advice.search import Recommendation as Recommendation
from .advice.tuning.decision import Tuning as Tuning
from .advice.tuning.tune import tune as tune
from .core.errors import SimlabError as SimlabError, Unanswerable as Unanswerable
from .core.notes import Note as Note, SimlabWarning as SimlabWarning
from .core.prompts import Prompt as Prompt, read_prompts as read_prompts
from .drafters.base import (
    Drafter as Drafter,
    DrafterTraits as DrafterTraits,
    Proposal as Proposal,
    Proposer as Proposer,
)
from .drafters.lookup import Lookup as Lookup
from .drafters.methods import Cost as Cost, Method as Method
from .drafters.specs import Stack as Stack, register_drafter as register_drafter
from .engines.base import Drafting as Drafting, Engine as Engine, register_engine as register_engine
from .engines.importing.importer import import_logs as import_logs
from .engines.profiling.from_bench import profile_from_bench as profile_from_bench
from .engines.profiling.from_server import profile_gguf as profile_gguf
from .engines.profiling.from_url import profile_server as profile_server
from .engines.reading import read_runs as read_runs
from .engines.run import Run as Run
from .hardware.profile import (
    Profile as Profile,
    bundled_profiles as bundled_profiles,
    load_profile as load_profile,
)
from .hardware.roofline import roofline_profile as roofline_profile
from .policies import (
    CONTINUE as CONTINUE,
    DROP as DROP,
    REUSE as REUSE,
    STOP as STOP,
    Batch as Batch,
    Draft as Draft,
    Policy as Policy,
    Setting as Setting,
    buffer as buffer,
    memory as memory,
    param as param,
    scratch as scratch,
    state as state,
)
from .policies.specs import grid as grid, parse_policy as parse_policy
from .recording.entry import record as record
from .recording.from_gguf import record_gguf as record_gguf
from .recording.from_url import record_server as record_server
from .recording.live.decoder import Generation as Generation, Round as Round
from .recording.live.device_check import (
    CheckedPair as CheckedPair,
    DeviceCheck as DeviceCheck,
    check_device as check_device,
)
from .recording.live.pair import Pair as Pair, generate as generate
from .recording.live.profiler import measure_profile as measure_profile
from .recording.live.validation import validate as validate
from .recording.models.model import Model as Model
from .recording.recorder import record_thresholds as record_thresholds
from .reporting.build import report as report
from .reporting.demo import demo as demo
from .reporting.experiment import Experiment as Experiment, load_experiment as load_experiment
from .reporting.manifest import sweep_case as sweep_case
from .simulation.options import Options as Options
from .simulation.prices import Times as Times
from .simulation.schedules import Schedule as Schedule, register_schedule as register_schedule
from .simulation.serving.load import Load as Load, load as load
from .simulation.serving.sweep import (
    highest_rate as highest_rate,
    stops_paying as stops_paying,
    sweep_load as sweep_load,
)
from .simulation.serving.traffic import read_arrivals as read_arrivals
from .simulation.statistics.comparison import Comparison as Comparison, compare as compare
from .simulation.sweeps.folds import fit as fit
from .simulation.sweeps.ranking import rank_drafters as rank_drafters
from .simulation.sweeps.reach import Reach as Reach, reach as reach
from .simulation.sweeps.replay import Replay as Replay, replay as replay
from .simulation.sweeps.results import write_csv as write_csv
from .simulation.sweeps.sweep import best as best, break_even as break_even, sweep as sweep
from .simulation.sweeps.tokens import drafted_tokens as drafted_tokens
from .simulation.sweeps.trajectory import Span as Span, trajectory as trajectory
from .traces import Header as Header, RowGroup as RowGroup, Trace as Trace, load_trace as load_trace
from .traces.merge import merge_traces as merge_traces, trace_info as trace_info
from .traces.synthetic import synthetic_trace as synthetic_trace
from .traces.vocabulary import cut_vocabulary as cut_vocabulary

__version__: str
