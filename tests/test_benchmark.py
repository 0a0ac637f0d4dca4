import json
import subprocess
import sys
from pathlib import Path

import pytest

# Model sizes that a rank sends a step, on two ranks.
SENT = {"limit": 0.0, "ddp_view": 1.0, "fully_shard": 2.0, "deepspeed2": 1.5}


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
def test_benchmark_counts_the_bytes_that_each_contender_sends(tmp_path):
    record = tmp_path / "results.json"
    tiny = ["--width=128", "--blocks=2", "--sequence-length=8", "--rounds=2", "--burst=1", "--deadline=60"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *tiny, f"--json={record}", "--contenders", *SENT],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr

    results = json.loads(record.read_text())["results"]
    for name, expected in SENT.items():
        assert f"| {name} " in done.stdout
        # Wide enough for headers, and for `fully_shard` gathering its root unit only once.
        assert results[name]["model_sizes_sent"] == pytest.approx(expected, rel=0.05), name
        assert results[name]["peak_bytes_per_parameter"] > 0
        if name != "limit":
            assert results[name]["final_loss"] == pytest.approx(results["ddp_view"]["final_loss"], abs=1e-4)
