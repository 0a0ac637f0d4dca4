"""The GPT example, as a user starts it on a machine with two GPUs."""

from functools import partial

import pytest

from tests import simulated_gpu
from tests.support import hardware
from tests.support.example import EXAMPLES, TEXT, run_example, run_forked, train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["zero2", "zero3", "fsdp2"])
@pytest.mark.usefixtures("plain_install")
def test_it_trains_saves_resumes_and_samples(name, tmp_path):
    pytest.importorskip("jsonargparse")
    if hardware.gpu_count() < 2:
        pytest.skip("needs two GPUs")
    (text := tmp_path / "text.txt").write_bytes(TEXT.encode())
    arguments = (f"--config={EXAMPLES / 'configs' / name}.yaml", "--trainer.accelerator=cuda")
    environment = simulated_gpu.environment() if simulated_gpu.is_installed() else {}
    # ZeRO-2 starts its ranks exactly as ZeRO-3 does, so it is spared the new interpreters.
    start = run_forked if name == "zero2" else partial(run_example, environment=environment)
    perplexity, checkpoint = train(start, text, 6, *arguments)
    resumed, _ = train(run_forked, text, 12, *arguments, f"--ckpt_path={checkpoint}")
    assert resumed < perplexity
