import json
import string
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import contenders, plot, targets
from benchmarks.measure import Result
from benchmarks.settings import SUITES, Settings

# Model sizes that a rank sends a step, on two ranks.
SENT = {"limit": 0.0, "ddp_view": 1.0, "fully_shard": 2.0, "deepspeed2": 1.5, "ldp_bf16": 0.5}
BRIEFLY = ["--sequence-length=8", "--rounds=1", "--burst=1", "--deadline=60"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")


def run(module, *arguments):
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_benchmark_counts_the_bytes_that_each_contender_sends(tmp_path):
    record = tmp_path / "results.json"
    tiny = ["--width=128", "--blocks=2", "--sequence-length=8", "--rounds=2", "--burst=1", "--deadline=60"]
    table = run("benchmarks", *tiny, "--suite=wire", f"--json={record}", "--contenders", *SENT)

    results = json.loads(record.read_text())["results"]
    for name, expected in SENT.items():
        assert f"| {name} " in table
        # Wide enough for headers, and for `fully_shard` gathering its root unit only once.
        assert results[name]["model_sizes_sent"] == pytest.approx(expected, rel=0.05), name
        assert results[name]["peak_bytes_per_parameter"] > 0
        if name != "limit":
            assert results[name]["final_loss"] == pytest.approx(results["ddp_view"]["final_loss"], abs=1e-4)


def test_one_run_holds_both_transports_and_hooks_that_compress(tmp_path):
    record = tmp_path / "results.json"
    names = ["sync_limit", "ldp_ddp", "ldp_ddp_p2p", "ddp_bf16", "ddp_powersgd"]
    size = ["--width=128", "--blocks=4"]  # which torch's DDP divides into two buckets
    run("benchmarks", *size, *BRIEFLY, "--no-memory", f"--json={record}", "--contenders", *names)
    measured = json.loads(record.read_text())
    sent = {name: result["model_sizes_sent"] for name, result in measured["results"].items()}
    assert 0 < sent["sync_limit"] < 0.001 and sent["ldp_ddp"] < 0.001
    assert [sent["ldp_ddp_p2p"], sent["ddp_bf16"]] == pytest.approx([1.0, 0.5], rel=0.05)
    assert 0.05 < sent["ddp_powersgd"] < 0.1  # Rank 8 leaves 1/12 of these matrices.

    results = {name: Result(**fields) for name, fields in measured["results"].items()}
    plot.draw(results, Settings(**measured["settings"]), tmp_path / "results.png")
    assert (tmp_path / "results.png").stat().st_size


def test_a_pretrained_model_with_tied_weights_ends_at_one_loss_under_all(tmp_path):
    transformers = pytest.importorskip("transformers")
    letters = {letter: number for number, letter in enumerate(string.ascii_letters)}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=64, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    record = tmp_path / "results.json"
    chosen = [f"--pretrained={tmp_path}", "--contenders", "ddp_view", "fully_shard", "ldp_zero3"]
    run("benchmarks", "--suite=distilgpt2", *BRIEFLY, f"--json={record}", *chosen)
    losses = [result["final_loss"] for result in json.loads(record.read_text())["results"].values()]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-5)


def test_suites_and_targets_name_contenders_that_exist():
    named = {name for suite in SUITES.values() for name in suite.get("contenders", ())}
    named |= {name for target in targets.TARGETS for name in (target.contender, *target.peers)}
    assert named <= {contender.name for contender in contenders.CONTENDERS}


def test_a_run_on_one_host_judges_sockets_against_sockets_and_memory_in_bytes():
    steps = {"ldp_ddp": 1.0, "ldp_fp8": 1.1, "ldp_ddp_p2p": 2.0, "ldp_fp8_p2p": 3.0, "ldp_zero2": 1.0}
    results = {name: Result("", [step], peak_bytes_per_parameter=14.0) for name, step in steps.items()}
    judged = {(v.target.contender, v.against): (v.ratio, v.met) for v in targets.judge(results, "one host")}
    assert judged["ldp_fp8", "ldp_ddp"] == (1.1, True)
    assert judged["ldp_fp8_p2p", "ldp_ddp_p2p"] == (1.5, False)
    assert judged["ldp_zero2", "a byte a parameter"] == (14.0, False)
    assert judged["ldp_ddp", "sync_limit"] == (None, None)


@pytest.mark.usefixtures("plain_install")
def test_no_strategy_reads_a_device_tensor_in_a_steady_step():
    rows = [line.split("|") for line in run("benchmarks.overhead", "--width=64", "--pairs=2").splitlines()]
    assert [row[6].strip() for row in rows if len(row) > 1 and "ldp_" in row[1]] == ["0"] * 5


@pytest.mark.usefixtures("plain_install")
def test_host_cost_counts_the_same_collectives_and_log_n_messages_at_any_size():
    output = run("benchmarks.host_cost", "--blocks=2", "--rounds=1", "--ranks", "8", "64")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    counts = {(row[0], int(row[1])): row[3:5] for row in rows if len(row) == 7 and row[1].isdigit()}
    assert len(counts) == 2 * 7
    for name in {name for name, _ in counts}:
        (few, messages), (many, more_messages) = (map(int, counts[name, size]) for size in (8, 64))
        assert 0 < few == many and more_messages == 2 * messages, name


def test_convergence_plots_loss_against_steps_and_bytes(tmp_path):
    short = ["--steps=10", "--validations=2", "--sync-every=5", "--seeds=1", "--fast-link"]
    run("benchmarks.convergence", *short, f"--out={tmp_path}", "--methods", "ddp", "diloco")
    curves = json.loads((tmp_path / "curves.json").read_text())["curves"]
    (ddp,), (diloco,) = curves["ddp"], curves["diloco"]
    assert ddp["losses"][1] < ddp["losses"][0]
    steady = [curve["bytes_sent"][1] - curve["bytes_sent"][0] for curve in (ddp, diloco)]
    assert steady[0] / steady[1] == pytest.approx(5, rel=0.02)
    assert (tmp_path / "convergence.png").stat().st_size


def test_the_pipeline_sends_what_the_split_by_hand_does_and_holds_half_the_state():
    output = run("benchmarks.pipeline", "--width=64", "--rounds=1")
    rows = [line.split("|") for line in output.splitlines() if line.startswith(("| by hand", "| ldp_"))]
    by_hand, ours = (float(row[-2]) for row in rows)
    assert ours == pytest.approx(by_hand, rel=0.05)
    assert 0.5 <= float(output.partition("one process's: ")[2].partition(",")[0]) < 0.55
