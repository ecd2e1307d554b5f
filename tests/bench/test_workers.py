import os
import signal

import torch

from truewarp.bench import operators, processes, session, timing
from truewarp.bench.results import Ceilings
from truewarp.errors import TruewarpError

_work = session.work


def _work_that_dies_at_gelu(*arguments):
    """This runs in the worker."""
    measure = operators.measure

    def fragile(workload, *others):
        if workload.operator == "gelu":
            os.kill(os.getpid(), signal.SIGKILL)
        if workload.operator == "rope":
            raise ValueError("no luck")
        print("a library's chatter")
        return measure(workload, *others)

    operators.measure, timing._MAX_COPIES = fragile, {"cpu": 2}
    return _work(*arguments)


def test_a_row_that_kills_its_process_loses_no_other(monkeypatch):
    monkeypatch.setattr(session, "work", _work_that_dies_at_gelu)
    cpu = torch.device("cpu")
    jobs = session.choose_jobs(cpu, ["rms_norm 1", "gelu 1", "rope 1", "write_kv 1"], None)
    outcomes = session._measure_in_workers(jobs, cpu, None, Ceilings(1e10, 1e11))
    assert [(job.group, row if isinstance(row, str) else list(row.peers)) for job, row in outcomes] == [
        ("rms_norm", ["torch"]),
        ("gelu", "its process ended with status -9"),
        ("rope", "ValueError: no luck"),
        ("write_kv", ["torch"]),
    ]


def test_two_crashes_in_a_row_end_their_group_and_no_other(monkeypatch):
    def stream(function, names, *others):
        for name in names:
            if name.startswith("linear"):
                raise TruewarpError("it died")
            yield name, "it ran"

    monkeypatch.setattr(processes, "stream", stream)
    cpu = torch.device("cpu")
    jobs = session.choose_jobs(cpu, ["linear", "gelu 1"], None)
    reasons = [row for _, row in session._measure_in_workers(jobs, cpu, None, Ceilings(1e10, 1e11))]
    assert reasons == ["it died"] * 2 + ["not tried, after two crashes in a row"] * (len(jobs) - 3) + [
        "it ran"
    ]
