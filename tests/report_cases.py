"""What the tests of reports share."""

import itertools

import simlab
from simlab.reporting import build
from simlab.reporting.cases import run_cases


def cases_of(*traces, **settings):
    return run_cases(simlab.Experiment(traces=list(traces), **settings))[0]


def few_figures(patch, count):
    """Drawing takes most of a report's time, and the page treats all figures alike."""
    planned = build.case_figures
    patch.setattr(build, "case_figures", lambda *given: itertools.islice(planned(*given), count))
    patch.setattr(build, "overview_figures", lambda cases: ())
