"""Without faults, `min_replicas` is plain DiLoCo."""

import pytest

from tests.support import diloco
from tests.support.diloco import Noisy, assert_close, assert_equal
from tests.support.elastic import fit, job_of


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [(3, {}), (2, {"compression": "int8"}), (4, {"replica_size": 2, "stage": 3})],
    ids=["three", "codec", "zero3"],
)
def test_without_faults_it_gives_plain_dilocos_weights_and_validations(tmp_path, ranks, strategy):
    settings = {"max_epochs": 2, "val_check_interval": 5}
    expected = diloco.train(Noisy, strategy, ranks, **settings)
    with job_of(tmp_path, ranks) as job:
        job.start(range(ranks), fit, Noisy, {**strategy, "min_replicas": 2}, **settings)
        results = job.results(range(ranks))
    for result in results:
        assert_equal(result["weights"], results[0]["weights"])
        assert_close(result["weights"], expected["weights"], 1e-5)
        assert_close(result["seen"][2:], expected["seen"][2:], 1e-5)
    assert [result["writes"] for result in results] == [True] + [False] * (ranks - 1)
