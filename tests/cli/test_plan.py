"""`lightning-dp plan`: what it reads, works out and advises. `test_plan_runs.py` compares with real ranks."""

import json
import sys

import lightning.pytorch as pl
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from benchmarks.planner.holdings import plan
from benchmarks.workload import GPT, Settings
from lightning_dp.cli import main
from lightning_dp.cli.plan import quantities
from tests.support.ranks import run_ranks

MODELS = """
import torch
from lightning.pytorch import LightningModule
from torch import nn

print("noise")

class Tower(LightningModule):
    def __init__(self, width: int, rate: float = 0.1, head: nn.Module | None = None):
        super().__init__()
        self.width, self.rate, self.head = width, rate, head
        self.drop_rates = torch.linspace(0, 1, 3).tolist()  # which fails on the meta device

    def configure_model(self):
        self.layers = nn.Sequential(*(nn.Linear(self.width, self.width, bias=False) for _ in range(3)))
        self.layers[2].weight = self.layers[1].weight
        self.layers[0].requires_grad_(False)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return [torch.optim.SGD(self.parameters(), lr=self.rate * 2, momentum=0.9)], []

class Late(LightningModule):
    def setup(self, stage):
        self.layer = nn.Linear(100, 10)

    def configure_optimizers(self):
        self.print("noise")
        return torch.optim.SGD(self.trainer.model.parameters())

def compiled():
    return torch.compile(Late(), backend="eager")

class Plain(torch.optim.SGD):
    pass

def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 2, stride=2))
"""
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    **{"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a user's models in it. The Hub is out of reach."""
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    yield tmp_path
    for name in ("my_models", "tower"):
        sys.modules.pop(name, None)


def refusal(*arguments):
    with pytest.raises(SystemExit) as caught:
        main(["plan", "--ranks=8", *arguments])
    assert "\n" not in caught.value.code
    return caught.value.code


def reference():
    return GPT(Settings())


def plan_reference(*options):
    common = ["--ranks=2", "--batch-size=2", "--sequence-length=64", "--step-time=500ms"]
    return plan(f"{__name__}:reference", *common, *options)


def test_values_as_people_type_them():
    for text in ("7B", "7b", "7e9", "7.0B", "7,000,000,000", "7_000_000_000", "7000M", "7 billion", "0.007T"):
        assert quantities.parameter_count(text) == 7e9, text
    sizes = {"80GB": 80e9, "80": 80e9, "80 gb": 80e9, "80G": 80e9, "80GiB": 80 * 2**30, "80e9": 80e9}
    for text, size in {**sizes, "81920MiB": 80 * 2**30, "1.5TB": 1.5e12}.items():
        assert quantities.memory_bytes("", text) == size, text
    for text in ("100Gbit/s", "100Gbps", "100gbps", "100 Gb/s", "100gbit", "100GbE", "12.5GB/s", "12.5GBps"):
        assert quantities.bytes_a_second("", text) == 12.5e9, text
    assert [quantities.seconds("", text) for text in ("500ms", "0.5", "0.5 s")] == [0.5] * 3


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("--link-speed", ["100", "100G", "100GB", "10gb/s", "10GBPS", "1,5Gbps", "0Gbps", "fast", "nan"]),
        ("--device-memory", ["81920", "80,5GB", "-80GB", "80 apples", "80Gbit/s", "1e999", ""]),
        ("--ranks", ["0", "2.5", "8k", "1.000", "1e9"]),
        ("--ranks-per-node", ["3"]),
        ("--precision", ["fp8"]),
        ("--optimizer", ["adamz"]),
        ("--compression", ["zip"]),
        ("--strategy", ["ldp_zero4"]),
        ("--auto-wrap-policy", ["Absent"]),
        ("--tensor-parallel-size", ["3", "0"]),
        ("--tensor-parallel-plan", ["absent=colwise", "head=diagonal", "head"]),
        ("--pipeline-parallel-size", ["3", "8"]),
        ("--schedule", ["dualpipe"]),
        ("--shards", ["3"]),
        ("--global-batch-size", ["0"]),
        ("--link-latency", ["soon"]),
        ("--attention", ["sparse"]),
        ("--lora-rank", ["0"]),
        ("--quantise", ["int3", "nf4"]),
    ],
)
def test_a_bad_value_is_named_in_one_line(flag, values):
    for value in values:
        message = refusal("1M", f"{flag}={value}")
        assert flag in message and value in message


@pytest.mark.parametrize("model", [["Tower", "--model-arg=width=64"], ["Late"]])
def test_a_pytorch_lightning_model_gets_the_same_plan(folder, model):
    (folder / "tower.py").write_text(MODELS.replace("lightning.pytorch", "pytorch_lightning"))
    first, second = (
        plan(f"{module}.{model[0]}", *model[1:], "--ranks=2") for module in ("my_models", "tower")
    )
    assert "class_path: lightning_dp.pl." in second["yaml"]
    assert json.dumps(second).replace("lightning_dp.pl.", "lightning_dp.") == json.dumps(first)


def test_a_bad_model_is_named_in_one_line(folder):
    (folder / "broken.json").write_text("{")
    (folder / "flat.yaml").write_text("model: {width: 8}")
    causes = {
        "7": "means 7",
        "1,3B": "ambiguous",
        "8x7B": "not valid",
        "absent.json": "no file",
        "absent.py:Model": "no file",
        "absent.Model": "No module named",
        "my_models.Tower": "--model-arg",
        "my_models:Absent": "Absent",
        "torch.nn.ReLU": "no trainable",
        "broken.json": "JSON",
        "flat.yaml": "class_path",
        "nobody/nothing": "Hub",
    }
    for model, cause in causes.items():
        assert cause in refusal(model), model


@pytest.mark.quick
@pytest.mark.parametrize(("count", "ranks"), [(7e9, 8), (70e9, 64), (405e9, 1024)])
def test_the_figures_of_the_zero_paper(count, ranks):
    result = plan(f"{count:g}", "--ranks", ranks, "--ranks-per-node=8", "--link-speed=3200Gbit/s")
    assert result["model"]["parameters"] == pytest.approx(count, rel=1e-4)
    rows = [result["strategies"][f"ldp_{name}"] for name in ("ddp", "zero1", "zero2", "zero3")]
    held = [row["model_state"]["total"] / count for row in rows]
    assert held == pytest.approx([16, 4 + 12 / ranks, 2 + 14 / ranks, 16 / ranks], rel=0.005)
    sent = [row["bytes_sent"] / (4 * count * (ranks - 1) / ranks) for row in rows]
    assert sent == pytest.approx([1, 1, 1, 1.5], rel=0.015)
    assert result["recommended"] == ("ldp_zero1" if ranks == 8 else "ldp_zero3")
    offloaded = result["strategies"]["ldp_zero2_offload"]
    assert offloaded["model_state"]["total"] == pytest.approx(2 * count, rel=0.005)
    assert offloaded["host_state"]["total"] == pytest.approx(14 * count / ranks, rel=0.005)
    # Gradients and masters are pinned, in blocks that are rounded up to less than twice their size.
    assert offloaded["host_state"]["total"] < offloaded["host_memory"] < 20 * count / ranks
    if ranks == 8:
        parts = {"weights": 1.75e9, "gradients": 1.75e9, "masters": 3.5e9, "optimizer": 7e9, "total": 14e9}
        assert rows[3]["model_state"] == pytest.approx(parts, rel=0.005)


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        (["--precision=bf16-mixed"], [4, 4, 0, 8]),
        (["--precision=64-true", "--optimizer=sgd-momentum"], [8, 8, 0, 8]),
        (["--optimizer=sgd"], [2, 2, 4, 0]),
        (["--optimizer=LARS"], [2, 2, 4, 4]),
        (["--optimizer=torch.optim.Adamax"], [2, 2, 4, 8]),
        (["--optimizer=muon"], [2, 2, 4, 4.4]),  # a tenth is the embedding, which AdamW steps
    ],
)
def test_bytes_a_parameter(options, parts):
    state = plan("10M", "--ranks=1", *options)["strategies"]["ldp_ddp"]["model_state"]
    assert [size / 1e7 for size in state.values()][:4] == pytest.approx(parts, rel=0.005)


def test_the_step_on_a_slow_link_and_what_is_recommended():
    slow = plan_reference("--link-speed=1Gbit/s")
    rows, size = slow["strategies"], 4 * slow["model"]["parameters"]
    assert [round(rows[name]["bytes_sent"] / size, 2) for name in ("ldp_zero3", "ldp_fsdp2")] == [1.43, 1.43]
    # Forward, then backward until the first of five buckets is full, and then the link never rests.
    assert rows["ldp_ddp"]["step_seconds"] == pytest.approx(0.5 / 3 + 1 / 3 / 4 + size / 125e6, rel=0.02)
    assert rows["ldp_diloco"]["step_seconds"] == pytest.approx(0.5 + size / 125e6 / 500)
    assert slow["recommended"] == "ldp_ddp+fp8" and "other weights" in slow["reason"]
    assert plan_reference("--link-speed=10Mbit/s")["recommended"] == "ldp_diloco+int4"
    assert plan_reference("--link-speed=100Gbit/s")["recommended"] == "ldp_ddp"
    assert plan("125M", "--ranks=8", "--link-speed=100Gbit/s")["recommended"] == "ldp_ddp"
    two_nodes = plan("1B", "--ranks=16", "--ranks-per-node=8", "--link-speed=100Gbit/s")
    assert two_nodes["recommended"] == "ldp_fsdp2+hybrid"


def test_stage_2_is_planned_with_the_smaller_buckets_that_cpus_get():
    def working(name, *options):
        return plan_reference("--link-speed=1Gbit/s", *options)["strategies"][name]["working_buffers"]

    cpu, gpu = "--accelerator=cpu", "--accelerator=gpu"
    assert working("ldp_zero2", cpu) < 0.6 * working("ldp_zero2", gpu)
    assert working("ldp_zero2+fp8", cpu) == working("ldp_zero2+fp8", gpu)


def test_an_optimizer_that_zero_cannot_shard_leaves_it_out():
    rows = plan("1M", "--ranks=2", "--optimizer=lightning_dp.OneBitAdam")["strategies"]
    assert list(rows) == ["ldp_ddp", "ldp_diloco", "ldp_diloco+int4"]


def test_the_activation_estimate_is_near_what_autograd_saves():
    with torch.device("meta"):
        model = reference()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            model(torch.zeros(2, 65, dtype=torch.long))
    storages = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in saved}
    for param in model.parameters():
        storages.pop(param.untyped_storage()._cdata, None)
    estimate = plan_reference()["strategies"]["ldp_ddp"]["activations"]
    assert estimate == pytest.approx(sum(storages.values()), rel=0.1)


def test_what_would_fit_does(capsys):
    job = ["3B", "--device-memory=4GB", "--sequence-length=512"]
    result = plan(*job, "--ranks=2")
    assert result["recommended"] is result["yaml"] is None
    ranks, devices, offload = result["ways_out"]
    assert plan(*job, "--ranks", ranks.split()[0])["strategies"]["ldp_zero3"]["fits"]
    assert plan(*job, "--ranks=2", "--device-memory", "".join(devices.split()[2:4])[:-1])["recommended"]
    host_memory = "".join(offload.split()[2:4])
    assert plan(*job, "--ranks=2", "--host-memory", host_memory)["recommended"] == "ldp_zero3_offload"
    main(["plan", "3B", "--ranks=1024", "--device-memory=500MB"])
    text = " ".join(capsys.readouterr().out.split())
    assert "Data parallelism alone cannot fit" in text and "tensor parallelism" in text
    assert "cannot fit" in refusal("3B", "--device-memory=500MB", "--yaml")


def test_a_users_class_is_built_without_weights(folder):
    width = 2**15  # 4 GB a layer
    (folder / "run.yaml").write_text(
        f"fit:\n  model:\n    class_path: my_models.Tower\n    init_args: {{width: {width}, rate: 1e-3}}\n"
    )
    (folder / "flat.yaml").write_text(f"\ufeffmodel:\r\n  width: {width}\r\n")
    given = ["--model-arg", f"width={width}", "--model-arg", "rate=1e-3"]
    ways = [["run.yaml"], ["my_models.Tower", "--config=flat.yaml"]]
    ways += [
        [name, *given] for name in ("my_models.Tower", "my_models:Tower", "tower.py", "my_models.py:Tower")
    ]
    (folder / "tower.py").write_text("from my_models import Tower")
    for way in ways:
        result = plan(*way, "--ranks=1")
        assert (result["model"]["parameters"], result["model"]["trainable"]) == (2 * width**2, width**2)
        assert result["strategies"]["ldp_ddp"]["model_state"]["total"] == (8 + 4 + 4) * width**2


def test_a_config_gives_nested_modules_and_the_trainers_settings(folder):
    head = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 7, "out_features": 5}}
    model = {"class_path": "my_models.Tower", "init_args": {"width": 4, "head": head}}
    trainer = {"precision": "bf16-mixed", "accumulate_grad_batches": 4}
    (folder / "run.yaml").write_text(yaml.safe_dump({"model": model, "trainer": trainer}))
    result = plan("run.yaml", "--model-arg=width=10", "--ranks=2")
    assert result["model"]["parameters"] == 240
    assert trainer.items() <= result["job"].items()


def test_the_optimizer_that_would_train_is_the_one_planned(folder):
    def moments(*arguments):
        state = plan(*arguments, "--ranks=1")["strategies"]["ldp_ddp"]["model_state"]
        return state["optimizer"] // 4040

    assert moments("1M", "--optimizer=my_models.Plain") == moments("my_models.Late") == 0
    assert moments("my_models.compiled", "--precision=fp32") == 0
    sections = {
        "{class_path: SGD, init_args: {lr: 1e-3, momentum: 0.9}}": 1,
        "{class_path: lightning_dp.LAMB, init_args: {betas: [0.9, 0.99]}}": 2,
        "Adam": 2,
        "null": 0,
    }
    for section, count in sections.items():
        (folder / "run.yaml").write_text(f"model: my_models.Late\noptimizer: {section}")
        assert moments("run.yaml") == count, section
    (folder / "run.yaml").write_text("model: my_models.Late\noptimizer: Adamz")
    assert "Adamz" in refusal("run.yaml") and moments("run.yaml", "--optimizer=adam") == 2


def test_convolutions_are_traced(folder):
    assert "--input-shape" in plan("my_models.convolutions", "--ranks=1")["notes"][0]
    result = plan("my_models.convolutions", "--ranks=1", "--input-shape=3x32x32", "--tflops=1")
    first, second = 2 * 32**2 * 8 * 27, 2 * 16**2 * 4 * 32
    assert result["compute_seconds"] * 1e12 == pytest.approx(2 * first + 3 * second, rel=0.01)


def test_hugging_face_configs(folder):
    transformers = pytest.importorskip("transformers")
    (folder / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    assert plan("config.json", "--ranks=8")["model"]["parameters"] == 6_738_415_616

    small = transformers.GPT2Config(n_layer=2, n_embd=24, vocab_size=50, n_positions=16)
    count = transformers.GPT2LMHeadModel(small).num_parameters()
    repository = folder / "hub/models--someone--gpt2.5"
    small.save_pretrained(snapshot := repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    (folder / "tuned.py").write_text(
        "from transformers import AutoModelForCausalLM\n"
        f"def load(): return AutoModelForCausalLM.from_pretrained({str(snapshot)!r})"
    )
    for name in ("someone/gpt2.5", snapshot, "tuned.py:load"):
        assert plan(name, "--ranks=2")["model"]["parameters"] == count
    assert plan(snapshot, "--ranks=2", "--model-arg=n_layer=3")["model"]["blocks"] == 3
    assert "n_layers" in refusal(str(snapshot), "--model-arg=n_layers=3")


def test_code_that_a_config_names_is_never_run(folder):
    pytest.importorskip("transformers")
    (folder / "custom.py").write_text("open('ran', 'w')")
    code = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", **code}))
    assert "never run" in refusal(".")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 1, **code}))
    assert plan(".", "--ranks=2")["model"]["description"] == "GPT2LMHeadModel"
    assert not (folder / "ran").exists()


class Empty(pl.LightningModule):
    pass


@pytest.mark.quick
def test_the_yaml_loads_under_lightning_cli(capsys, tmp_path):
    job = [f"{__name__}:reference", "--ranks=4", "--ranks-per-node=2", "--precision=bf16-true"]
    job += [
        "--activation-checkpointing",
        "--auto-wrap-policy=Block",
        "--host-memory=1GB",
        "--bucket-cap-mb=5",
        *("--tensor-parallel-plan=blocks.*.mlp.1=colwise", "--tensor-parallel-plan=blocks.*.mlp.3=rowwise"),
    ]
    rows = plan(*job)["strategies"]
    main(["plan", *job, "--yaml", "--strategy=ldp_zero3+fp8"])
    assert capsys.readouterr().out == rows["ldp_zero3+fp8"]["yaml"]
    main(["plan", *job])
    text = capsys.readouterr().out
    assert all(f"\n{name} " in text for name in rows) and text.endswith(plan(*job)["yaml"])

    def load(names):
        sys.argv = ["train"]
        for name in names:
            (file := tmp_path / "plan.yaml").write_text(rows[name]["yaml"])
            options = [f"--config={file}", "--trainer.accelerator=cpu", "--trainer.logger=false"]
            trainer = LightningCLI(Empty, args=options, run=False, seed_everything_default=False).trainer
            assert (trainer.world_size, trainer.precision) == (4, "bf16-true")
            assert f"lightning_dp.{type(trainer.strategy).__name__}" in rows[name]["yaml"]

    # Between them, these have every class and argument.
    names = ["ldp_ddp", "ldp_zero3_offload", "ldp_zero3+fp8", "ldp_fsdp2+hybrid", "ldp_diloco+int4"]
    run_ranks(None, load, [*names, "ldp_fsdp2+tp", "ldp_pipeline", "ldp_pipeline+tp"])
