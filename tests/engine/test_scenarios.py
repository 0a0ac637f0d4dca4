"""Every case under every strategy: the result of one process, or an error with the cause and a way out."""

import re

import pytest

from tests import simulated_gpu
from tests.support import thresholds
from tests.support.compatibility import BREADTH, KINDS, SCENARIOS, cases_of, kind_of
from tests.support.ranks import RankError, run_ranks
from tests.support.training import STRATEGIES, assert_all_match_one_process, fit

NAMES = dict(zip(STRATEGIES, ("DDP", "ZeRO-1", "ZeRO-2", "ZeRO-3", "FSDP2"), strict=True))
REFUSED = [(case, strategy) for kind in KINDS for strategy in kind.refused for case in cases_of(kind)]

_SPARSE = "the simulator has no sparse tensors"
NOT_SIMULATED = {"SparseEmbeddingsWithAdagrad": _SPARSE, "SparseAdamBesideOthers": _SPARSE}
NOT_ON_GPUS = {
    "AveragingWithBuffers": "torch's averaging fails on a GPU's integer buffers, in one process too"
}


@pytest.fixture(autouse=True)
def skip_what_the_device_cannot_run(request):
    reasons = (NOT_ON_GPUS if request.config.getoption("gpu") else {}) | (
        NOT_SIMULATED if simulated_gpu.is_installed() else {}
    )
    if "case" in request.fixturenames and (reason := reasons.get(request.getfixturevalue("case").__name__)):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def take_the_paths_of_large_tensors():
    with thresholds.lowered():
        yield


def name_of(value):
    return NAMES.get(value) or value.__name__


def accepting(case):
    return [strategy for strategy in STRATEGIES if strategy not in kind_of(case).refused]


@pytest.mark.parametrize("case", SCENARIOS, ids=name_of)
def test_scenario(case):
    """The world sizes take turns, so that each strategy meets both often."""
    strategies = accepting(case)
    sizes = getattr(case, "world_sizes", (2, 3))
    for turn, world_size in enumerate(sizes, SCENARIOS.index(case)):
        assert_all_match_one_process(case, strategies[turn % len(sizes) :: len(sizes)], world_size)


@pytest.mark.parametrize("case", BREADTH, ids=name_of)
def test_breadth(case):
    """Layer types, autograd, optimizers, callbacks and Hugging Face models."""
    assert_all_match_one_process(case, accepting(case))


@pytest.mark.parametrize(("case", "strategy"), REFUSED, ids=name_of)
def test_refused_with_the_cause_and_a_way_out(case, strategy):
    cause, way_out = kind_of(case).refused[strategy]
    with pytest.raises(RankError, match=f"{cause}.*{way_out}"):
        run_ranks(2, fit, case, 2, strategy)


def test_a_way_out_is_not_refused_too():
    strategies = dict(zip(("ldp_ddp", "ldp_zero1", "ldp_zero2", "ldp_zero3"), STRATEGIES, strict=False))
    for kind in KINDS:
        assert not {strategies[refusal.way_out] for refusal in kind.refused.values()} & set(kind.refused)


def test_the_documented_table_is_the_tested_one(pytestconfig):
    def cell(refusal):
        return "right" if refusal is None else f"refused: `{refusal.way_out}`"

    expected = [[kind.title, *(cell(kind.refused.get(s)) for s in STRATEGIES)] for kind in KINDS]
    page = (pytestconfig.rootpath / "docs/compatibility.md").read_text()
    header, _, *rows = re.search(r"(^\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    assert header.strip("| ").split(" | ")[1:] == list(NAMES.values())
    assert [row.strip("| ").split(" | ") for row in rows] == expected
    for kind in KINDS:
        assert cases_of(kind) and set(kind.names.split()) <= set(map(name_of, cases_of(kind))), kind.title
