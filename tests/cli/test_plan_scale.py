"""`lightning-dp plan` on large jobs: attention, latency, pipelines, fine-tuning and published runs."""

import json
import subprocess
import sys
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.planner.holdings import plan
from benchmarks.planner.live_memory import LiveMemory
from benchmarks.planner.published_runs import RUNS, llama_config
from lightning_dp.cli.plan.evidence import CHECKED
from lightning_dp.cli.plan.pipeline_costs import batches_in_flight
from lightning_dp.engine.footprint import stored_bytes
from lightning_dp.model.policies import recompute_in_backward

transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]
CLUSTER = ["--ranks-per-node=8", "--link-speed=3200Gbit/s"]
SMALL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512}


@pytest.fixture
def plan_of(tmp_path):
    def plan_config(config, *options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return plan(tmp_path / "config.json", *options)

    return plan_config


def recommended(result):
    return result["strategies"][result["recommended"]]


@pytest.mark.parametrize(
    "config",
    [SMALL, {"model_type": "gpt2", "n_layer": 2, "n_embd": 96}, SMALL | {"model_type": "gpt_neox"}],
    ids=lambda config: config["model_type"],
)
def test_the_flops_are_those_that_torch_counts(plan_of, config):
    config = config | {"vocab_size": 512}
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
        mask = torch.zeros(1, 1, 1024, 1024)
        model(torch.zeros(1, 1024, dtype=torch.long), attention_mask=mask).logits.sum().backward()
    options = ["--ranks=1", "--sequence-length=1024", "--tflops=1"]
    eager = plan_of(config, *options, "--attention=eager")
    assert eager["compute_seconds"] * 1e12 == pytest.approx(counter.get_total_flops(), rel=0.01)
    fused = plan_of(config, *options)
    assert fused["compute_seconds"] < eager["compute_seconds"]
    scores = 1024**2 * settings.num_attention_heads * settings.num_hidden_layers
    kept = [result["strategies"]["ldp_ddp"]["activations"] for result in (eager, fused)]
    assert 6 * scores <= 1.01 * (kept[0] - kept[1]) < 12 * scores  # in fp32 and in bf16


@pytest.mark.parametrize("recompute", ["off", "on"])
def test_activations_are_the_peak_of_a_real_llama(plan_of, recompute):
    from benchmarks.planner.one_rank import llama_on_meta

    config, memory = llama_config("8B") | {"num_hidden_layers": 4, "vocab_size": 32000}, LiveMemory()
    model = llama_on_meta(config).bfloat16()
    recompute_in_backward(list(model.model.layers) * (recompute == "on"), ExitStack())
    for param in model.parameters():
        param.grad = torch.empty_like(param)
        memory.count(param.untyped_storage())
        memory.count(param.grad.untyped_storage())
    state, tokens = memory.now, torch.zeros(1, 32768, dtype=torch.long, device="meta")
    with memory.counting():
        model(tokens, labels=tokens).loss.backward()
    result = plan_of(config, "--ranks=1", "--sequence-length=32768", "--activation-checkpointing", recompute)
    assert result["strategies"]["ldp_ddp"]["activations"] == pytest.approx(memory.peak - state, rel=0.1)


def test_latency_rules_out_flat_sharding_on_many_ranks(plan_of):
    job = [llama_config("8B"), *CLUSTER, "--sequence-length=8192"]
    few, many = plan_of(*job, "--ranks=128"), plan_of(*job, "--ranks=16384")
    assert (
        few["strategies"]["ldp_zero3"]["efficiency"]
        > 0.9
        > 0.4
        > many["strategies"]["ldp_zero3"]["efficiency"]
    )
    assert recommended(many)["layout"]["shards"] <= 128 and "device_mesh" in many["yaml"]
    assert "hybrid sharding" in many["notes"][-1] and "--global-batch-size" in " ".join(many["notes"])
    assert few["strategies"]["ldp_fsdp2"]["extrapolations"] == []
    slower = plan_of(*job, "--ranks=128", "--link-latency=2ms")["strategies"]
    assert slower["ldp_fsdp2"]["efficiency"] < 0.6


def test_405b_gets_a_layout_with_the_global_batch(plan_of):
    job = [*CLUSTER, "--ranks=16384", "--sequence-length=8192", "--global-batch-size=2048"]
    result = plan_of(llama_config("405B"), *job)
    assert recommended(result)["fits"] and "tensor_parallel_size: 8" in result["yaml"]
    assert set(result["strategies"]) == {"ldp_fsdp2+tp", "ldp_pipeline+tp"}
    for layout in (row["layout"] for row in result["strategies"].values()):
        data = layout["replicas"] * layout["shards"]
        assert data * layout["tensor"] * layout["pipeline"] == 16384
        assert data * layout["accumulate_grad_batches"] == 2048


def torchs_actions(schedule, ranks, batches):
    """For each rank, its (kind, stage, batch) in order. "B" is both "I" and "W", the halves of backward."""
    kind = {"interleaved": "ScheduleInterleaved1F1B", "zero_bubble": "ScheduleInterleavedZeroBubble"}[
        schedule
    ]
    common = {"num_stages": 2 * ranks, "group_size": ranks, "group_rank": 0, "submod": nn.Identity()}
    stages = [SimpleNamespace(stage_index=index, **common) for index in (0, ranks)]
    orders = getattr(pipelining, kind)(stages, batches).pipeline_order.values()
    return [[(a.computation_type.value, a.stage_index, a.microbatch_index) for a in o if a] for o in orders]


def duration(actions):
    """When the last action ends, if a forward and each half of a backward take 1."""
    clocks, ends, last = [0] * len(actions), {}, 2 * len(actions) - 1
    while any(actions):
        for rank, queue in enumerate(actions):
            for kind, stage, batch in queue[:1]:
                source = (kind == "F", stage - 1 if kind == "F" else stage + 1, batch)
                needs = kind != "W" and 0 <= source[1] <= last
                if source in ends or not needs:
                    clocks[rank] = max(clocks[rank], ends[source] if needs else 0) + 1 + (kind == "B")
                    ends.setdefault((kind == "F", stage, batch), clocks[rank])
                    queue.pop(0)
    return max(clocks)


@pytest.mark.parametrize(("ranks", "batches"), [(2, 2), (4, 6), (4, 16), (8, 8)])
@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
def test_bubbles_and_batches_in_flight_are_those_of_torchs_schedules(plan_of, schedule, ranks, batches):
    actions = torchs_actions(schedule, ranks, batches)
    for rank, own in enumerate(actions):
        held = accumulate({"F": 1, "I": 0}.get(kind, -1) for kind, _, _ in own)
        assert batches_in_flight(schedule, rank, ranks, 2, batches) == max(held)
    job = ["--ranks", ranks, "--pipeline-parallel-size", ranks, "--global-batch-size", batches]
    config = SMALL | {"num_hidden_layers": 16, "vocab_size": 8}
    row = recommended(plan_of(config, *job, "--step-time=1000", "--schedule", schedule))
    assert row["efficiency"] == pytest.approx(6 * batches / duration(actions), rel=0.02)


def test_gpipe_has_the_bubble_of_1f1b_and_holds_every_batch(plan_of):
    config = SMALL | {"num_hidden_layers": 16, "vocab_size": 8}
    job = ["--ranks=4", "--pipeline-parallel-size=4", "--global-batch-size=16", "--step-time=1000"]
    rows = [recommended(plan_of(config, *job, "--schedule", name)) for name in ("gpipe", "1f1b")]
    assert [row["bubble_seconds"] for row in rows] == pytest.approx([1000 * 3 / 16] * 2, rel=0.01)
    assert rows[0]["activations"] == pytest.approx(4 * rows[1]["activations"], rel=0.1)
    assert "the gpipe schedule" in rows[0]["extrapolations"]


def test_tensor_parallelism_is_offered_only_where_it_would_run(plan_of):
    def sizes(config, *options):
        rows = plan_of(config, "--ranks=8", *options)["strategies"].values()
        return {row["layout"]["tensor"] for row in rows} - {1}

    assert sizes(SMALL) == {2}  # It has two heads of keys.
    assert sizes(SMALL | {"model_type": "qwen3"}) == set()  # Its plan has a style that the strategy lacks.
    assert sizes(SMALL, "--lora-rank=4") == set()
    tied = plan_of(SMALL | {"tie_word_embeddings": True}, "--ranks=2", "--tensor-parallel-size=2")
    assert "q_proj: colwise" in tied["yaml"] and "lm_head" not in tied["yaml"]
    with pytest.raises(SystemExit, match="the heads"):
        sizes(SMALL, "--tensor-parallel-size=4")


def test_lora_and_quantised_weights_have_the_sizes_of_the_libraries(plan_of, tmp_path, monkeypatch):
    peft, bitsandbytes = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).bfloat16()
    weights = 0
    for name, param in model.named_parameters():
        if name.endswith("_proj.weight"):
            packed, state = bitsandbytes.functional.quantize_4bit(param.data, quant_type="nf4")
            weights += packed.nbytes + state.absmax.nbytes
        else:
            weights += stored_bytes(param)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["q_proj", "down_proj"]))
    trainable = tuned.get_nb_trainable_parameters()[0]
    lora = ["--lora-rank=64", "--lora-target=q_proj,down_proj"]
    result = plan_of(SMALL, "--ranks=1", *lora, "--quantise=nf4", "--optimizer=bitsandbytes.optim.AdamW8bit")
    state = result["strategies"]["ldp_ddp"]["model_state"]
    assert result["model"]["trainable"] == trainable
    assert state["weights"] == pytest.approx(weights + 2 * trainable, rel=0.001)
    assert state["optimizer"] == pytest.approx(
        2.03 * trainable + 16 * 2048, rel=0.01
    )  # with 16 pairs of maps

    (tmp_path / "qlora.py").write_text(
        "import peft, transformers\n"
        "def load():\n"
        "    bits = transformers.BitsAndBytesConfig(load_in_4bit=True)\n"
        f"    path = {str(tmp_path)!r}\n"
        "    model = transformers.LlamaForCausalLM.from_pretrained(path, quantization_config=bits)\n"
        "    return peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=['q_proj', 'down_proj']))"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = plan(f"{tmp_path}/qlora.py:load", "--ranks=1", "--precision=bf16-true", "--optimizer=adamw8bit")
    assert own["strategies"]["ldp_ddp"]["model_state"] == pytest.approx(state, rel=0.02)
    assert own["compute_seconds"] == pytest.approx(result["compute_seconds"], rel=0.01)
    full = plan_of(SMALL, "--ranks=1", "--sequence-length=16")["compute_seconds"]
    frozen = plan_of(SMALL, "--ranks=1", "--sequence-length=16", "--lora-rank=1")["compute_seconds"]
    assert frozen == pytest.approx(full * 2 / 3, rel=0.05)  # Frozen weights get no gradient.


def test_the_checked_ranges_are_those_of_the_published_runs():
    sizes = {
        "ranks": [run.ranks for run in RUNS],
        "shards": [run.layout.shards for run in RUNS],
        "tensor-parallel ranks": [run.layout.tensor for run in RUNS],
        "pipeline ranks": [run.layout.pipeline for run in RUNS],
        "tokens in a sample": [run.sequence_length for run in RUNS],
        "tokens in a batch": [run.sequence_length * run.batch_size for run in RUNS],
        "tokens in a step": [
            r.sequence_length * r.batch_size * r.micro_batches * r.layout.data for r in RUNS
        ],
    }
    for name, values in sizes.items():
        assert CHECKED[name] in ((1, max(values)), (min(values), max(values))), name


def test_the_docs_have_the_comparison_with_published_runs():
    from benchmarks.planner import published

    def cells(text):
        return [[cell.strip() for cell in line.split("|")] for line in text.splitlines()]

    documented = cells((ROOT / "docs/planning.md").read_text())
    for row in cells(published.comparison()):
        assert len(row) == 1 or "---" in row[1] or row in documented


@pytest.mark.parametrize(
    "layout", [["--pipeline-parallel-size=1"], ["--pipeline-parallel-size=2", "--schedule=1f1b"]]
)
def test_one_of_many_ranks_holds_what_was_planned(layout):
    command = [sys.executable, "-m", "benchmarks.planner.one_rank", "--blocks=4", "--tensor-parallel-size=8"]
    output = subprocess.run([*command, *layout], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    state, peak = (
        float(cell.split("(")[1].rstrip("%) ")) for cell in output.splitlines()[-1].split("|")[3:5]
    )
    assert "rank 0 of 16,384" in output and abs(state) < 1
    assert 0 <= peak < 25  # A plan adds the peaks of buffers and activations, which shows with few blocks.
