"""A seeded handful of the faults that `python -m tests.campaign` strikes with."""

from unittest import mock

import pytest

from lightning_dp.loop import resume
from tests.campaign import checking
from tests.campaign.faults import KINDS, NEEDS_NAMESPACES, Fault, Job, draw_faults
from tests.campaign.running import may_create_namespaces


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_loses_nothing(tmp_path, kind):
    if kind in NEEDS_NAMESPACES and not may_create_namespaces():
        pytest.skip("needs iproute2, and the right to create namespaces")
    outcomes = (checking.outcome(fault, tmp_path) for fault in draw_faults(KINDS.index(kind), [kind]))
    assert next(outcome for outcome in outcomes if outcome != "not reached") in checking.GOOD


def test_an_inexact_resume_is_found(tmp_path):
    fault = Fault(Job(workers="persistent"), "sigterm to all", visit=6)
    assert checking.outcome(fault, tmp_path) == "saved and stopped"
    with mock.patch.object(resume, "restore_worker_generators", lambda *_: None):
        assert "with other weights" in checking.outcome(fault, tmp_path)
