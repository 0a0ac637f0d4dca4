import json

import pytest

from lightning_dp import GradientNoiseScale, LRScaling, ScalingEfficiency
from tests.gpu.support import PLAIN, TOLERANCE, on_each
from tests.support.training import Case, assert_same, fit, one_process

pytestmark = pytest.mark.gpu


class Biased(Case):
    """Its ranks' gradients have enough in common for an estimate of the noise scale."""

    def data(self, batch, rank):
        x, y = super().data(batch, rank)
        return x, y + 20


def test_all_three_together(tmp_path):
    def train(stage, settings):
        noise, path = GradientNoiseScale(batch_size=4), tmp_path / f"{stage}.json"
        efficiency = ScalingEfficiency(warmup_steps=1, batch_size=4, json_path=path, verbose=False)
        callbacks = [LRScaling(4, batch_size=4), efficiency, noise]
        return fit(Biased, 2, stage, settings, {"callbacks": callbacks}), noise.noise_scale, path

    class TwiceTheRate(Biased):
        def optimizer(self, params):
            optimizer = super().optimizer(params)
            optimizer.param_groups[0]["lr"] *= 2
            return optimizer

    expected, outcomes = one_process(TwiceTheRate, 2), on_each(2, PLAIN, train)
    for results in outcomes.values():
        trained, (noise_scale, _), (path, _) = zip(*results, strict=True)
        assert_same(trained, expected, TOLERANCE)
        assert noise_scale > 0
        assert noise_scale == pytest.approx(outcomes["ddp"][0][1], rel=0.01)
        assert json.loads(path.read_text())["samples_per_second"] > 0
