"""`stage="auto"`: its choice for a given amount of free memory, and its training against one process."""

import io
import re
from contextlib import redirect_stdout
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from benchmarks.planner.holdings import model_state_bytes
from lightning_dp import LAMB, DiLoCoStrategy, ZeROStrategy
from lightning_dp.checkpoint.storage import _left_in_cgroups
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.engine import Engine
from lightning_dp.engine.footprint import Footprint, stored_bytes
from lightning_dp.engine.interop.state_size import state_per_element
from lightning_dp.engine.quantised.module import has_sharded_components
from lightning_dp.engine.quantised.weights import quantised_weights
from lightning_dp.model import auto_stage, free_memory
from lightning_dp.model.free_memory import RankMemory
from tests.support.ranks import run_ranks
from tests.support.training import (
    WIDTH,
    Case,
    assert_same,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)

bnb = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")

HIDDEN, DEPTH = 256, 24
P = DEPTH * 2 * WIDTH * HIDDEN
"""About the number of parameters. With Adam on two ranks the stages take 12, 10 and 8 bytes for each."""
ROOM = {1: 14 * P, 2: 12 * P, 3: 9.8 * P}


def layers():
    torch.manual_seed(1)
    block = lambda: nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH))  # noqa: E731
    return nn.ModuleList(block() for _ in range(DEPTH))


class Deep(Case):
    batches = 2

    def build(self):
        self.blocks = layers()

    def features(self, x, batch=0, rank=0):
        for layer in self.blocks:
            x = x + layer(x) / DEPTH
        return x

    def test_step(self, batch):
        self.seen.append(self(torch.ones(WIDTH)).sum().item())


class Late(Deep):
    def build(self):
        self.blocks = None

    def configure_model(self):
        if self.blocks is None:
            self.blocks = layers()


class OnMeta(Deep):
    def build(self):
        with torch.device("meta"):
            self.blocks = layers()


class WithSGD(Deep):
    def optimizer(self, params):
        return torch.optim.SGD(params, lr=0.1)


def run(model, room, host=2**40, call="fit", trainer=None, ckpt_path=None, **settings):
    """Run with `room` bytes for the model on the last rank, and plenty on the others."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    if not hasattr(trainer, "fit"):
        settings = {"activation_share": 0, "persistence_threshold": 16, "bucket_cap_mb": 1 / 64} | settings
        trainer = make_trainer(make_strategy("auto", **settings), **trainer or {})
    figures = (int(room), int(host)) if is_last else (2**40, 2**40)
    with (
        mock.patch.object(RankMemory, "room_for", lambda *_: figures),
        redirect_stdout(io.StringIO()) as printed,
    ):
        if call == "fit":
            trainer.fit(model, ckpt_path=ckpt_path)
        else:
            trainer.test(model, DataLoader(range(1), batch_size=None), ckpt_path=ckpt_path, verbose=False)
    lines = printed.getvalue().splitlines()
    assert len(lines) == (dist.get_rank() == 0)
    assert all(f"chose stage {trainer.strategy.stage}" in line for line in lines)
    return trainer, "".join(lines)


def outcome(model):
    return {"weights": weights_of(model), "seen": model.seen}


def test_the_tightest_rank_decides_and_every_choice_trains_as_one_process(tmp_path):
    def ranks():
        results = []
        for case in (Deep, Late):
            for stage, room in ROOM.items():
                trainer, line = run(model := case(2), room)
                assert trainer.strategy.stage == stage, line
                results.append(outcome(model))
            trainer, line = run(model := case(2), 2 * P, offload_dir=tmp_path)
            config = trainer.strategy._config
            assert (config.stage, config.offload_optimizer, config.offload_parameters) == (3, "nvme", "nvme")
            results.append(outcome(model))
        assert run(WithSGD(2), ROOM[3])[0].strategy.stage == 1
        assert run(Deep(2), ROOM[1], activation_share=0.3)[0].strategy.stage == 3
        assert run(Deep(2), ROOM[1], offload_parameters="cpu")[0].strategy.stage == 3
        assert (
            run(Deep(2), ROOM[1], auto_wrap_policy="Sequential", weight_compression="int8")[0].strategy.stage
            == 1
        )
        return results

    expected = one_process(Deep, 2)
    for results in zip(*run_ranks(2, ranks), strict=True):
        assert_same(results, expected)


def test_a_cast_keeps_the_masters_of_the_named_stage():
    class InFloat32(Late):
        def configure_model(self):
            torch.set_default_dtype(torch.float32)
            super().configure_model()

    def ranks():
        bf16 = {"precision": "bf16-true"}
        make_trainer(make_strategy(1), **bf16).fit(expected := InFloat32(2))
        for stage, room in {1: 20 * P, 3: 9.9 * P}.items():
            trainer, line = run(model := InFloat32(2), room, trainer=bf16)
            assert trainer.strategy.stage == stage, line
            assert_same([outcome(model)], outcome(expected), tolerance=0)

    run_ranks(2, ranks)


def test_each_run_chooses_again_and_checkpoints_cross_choices(tmp_path):
    def ranks():
        results = []
        for first, second, cases in ((1, 3, [Deep]), (3, 2, [Late, OnMeta])):
            trainer, _ = run(model := Late(2), ROOM[first], unshard_after_run=False)
            trainer.save_checkpoint(path := tmp_path / f"{first}.ckpt")
            for stage, room in ((1, 5 * P), (3, 3 * P)) if first == 3 else ():
                assert run(model, room, call="test", trainer=trainer)[0].strategy.stage == stage
                run(fresh := OnMeta(2), room, call="test", ckpt_path=path)
                assert fresh.seen == [pytest.approx(model.seen.pop())]
            trainer.fit_loop.max_epochs = 2
            assert run(model, ROOM[second], trainer=trainer)[0].strategy.stage == second
            for case in cases:
                resumed, _ = run(model := case(2), ROOM[second], trainer={"max_epochs": 2}, ckpt_path=path)
                assert resumed.strategy.stage == second
                results.append(outcome(model))
        return results

    expected = one_process(Deep, 2, trainer={"max_epochs": 2})
    for results in zip(*run_ranks(2, ranks), strict=True):
        assert_same(results, expected)


def test_when_nothing_fits_all_ranks_say_so_before_they_allocate():
    def ranks():
        with mock.patch.object(Engine, "__init__", side_effect=AssertionError):
            with pytest.raises(
                RuntimeError, match=r"nothing fits.*stage 3.*before any optimizer.*offload_dir"
            ):
                run(model := OnMeta(2), 3 * P)
            assert model.blocks[0][0].weight.is_meta
            with pytest.raises(
                RuntimeError, match=r"takes 1.3\d MB with AdamW.*activation_share=0.\d+` or"
            ) as error:
                run(Deep(2), ROOM[1], activation_share=0.5)
            with pytest.raises(RuntimeError, match=r"Even stage 2.*`compression` that stage 3 takes"):
                run(Deep(2), ROOM[3], compression="topk")
            with (
                mock.patch.object(free_memory, "available_bytes", lambda: 1000),
                pytest.raises(RuntimeError, match="no room for the model, even sharded"),
            ):
                run(Late(2), ROOM[1])
        share = float(re.search(r"set `activation_share=([\d.]+)`", str(error.value))[1])
        return run(Deep(2), ROOM[1], activation_share=share)[0].strategy.stage

    assert run_ranks(2, ranks) == [3, 3]


def test_the_arithmetic_agrees_with_the_bytes_that_ranks_hold():
    class Measured(Deep):
        def on_train_batch_end(self, *_):
            self.held = model_state_bytes(self.trainer)

    class Frozen(Measured):
        def build(self):
            self.blocks = layers()
            self.blocks[:16].requires_grad_(False)

        def optimizer(self, params):
            return LAMB(params, lr=0.01)

    def ranks():
        planned = {}

        def recording(module, keys, config, *args):
            planned[config.stage] = footprint = Footprint(module, keys, config, *args)
            return footprint

        stages = set()
        bf16 = {"trainer": {"precision": "bf16-true"}, "fp32_gradients": True}
        for case, room, settings in [
            *((Measured, room, {}) for room in ROOM.values()),
            (Measured, 20 * P, bf16),
            (Measured, 12 * P, bf16),
            (Frozen, 5.5 * P, {}),
        ]:
            with mock.patch.object(auto_stage, "Footprint", recording):
                trainer, _ = run(model := case(2), room, **settings)
            stages.add(stage := trainer.strategy.stage)
            (held,) = trainer.strategy._plane.maximum([model.held])
            assert planned[stage].device.total == pytest.approx(held, rel=0.01)
        assert stages == {1, 2, 3}

    run_ranks(2, ranks)


class QuantisedBase(Deep):
    """Half of its frozen weights have 8 bits and half have 4, which with scales is 0.8 bytes for each."""

    SIZE = 16 * HIDDEN**2

    def build(self):
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, HIDDEN, bias=False), bnb.nn.LinearNF4(HIDDEN, HIDDEN, bias=False))
            for _ in range(8)
        ).requires_grad_(False)
        for block in self.blocks:
            ao.quantize_(block[:1], ao.Int8WeightOnlyConfig())
        self.first, self.head = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, 3)

    def features(self, x, batch=0, rank=0):
        return super().features(self.first(x))

    def on_train_end(self):
        assert list(map(id, self.trainer.optimizers[0].param_groups[0]["params"])) == list(
            map(id, self.parameters())
        )
        self.is_sharded = has_sharded_components(self.blocks[0][1].weight)


def trained_outcome(model):
    weights = {name: p.detach().cpu().clone() for name, p in model.named_parameters() if p.requires_grad}
    return {"weights": weights}


def quantised_in_one_process():
    make_trainer().fit(model := QuantisedBase(2))
    return trained_outcome(model)


def test_quantised_weights_count_with_their_real_bytes(tmp_path):
    def ranks():
        results = []
        model = QuantisedBase(2)  # bitsandbytes quantises it when it is moved
        planned = Footprint(model.blocks, {}, EngineConfig(), 2, torch.device("cpu"), {}, []).device.total
        parts = (
            part for weight in quantised_weights(model.to("cpu")) for part in weight.components().values()
        )
        assert 1 <= planned / sum(part.nbytes for part in parts) < 1.03
        # With 0.828 bytes for each, the weights fit whole until the optimizer's state is known.
        for each, stage in ((0.95, 1), (0.828, 3), (0.7, 3)):
            trainer, line = run(model := QuantisedBase(2), each * QuantisedBase.SIZE)
            assert trainer.strategy.stage == stage and model.is_sharded == (stage == 3), line
            results.append(trained_outcome(model))
        trainer, _ = run(
            model := QuantisedBase(2), 0.4 * model.SIZE, offload_dir=tmp_path, unshard_after_run=False
        )
        assert trainer.strategy._config.offload_parameters == "nvme"
        trainer.fit_loop.max_epochs = 2
        results.append(trained_outcome(model))
        assert run(model, model.SIZE, trainer=trainer)[0].strategy.stage == 1 and not model.is_sharded
        return results

    (expected,) = run_ranks(None, quantised_in_one_process)
    for results in zip(*run_ranks(2, ranks), strict=True):
        assert_same(results, expected)


def torchao_adam(params):
    return pytest.importorskip("torchao.optim").AdamW8bit(params)


@pytest.mark.parametrize(
    "build",
    [
        torch.optim.SGD,
        partial(torch.optim.SGD, momentum=0.9),
        partial(torch.optim.AdamW, amsgrad=True, fused=True),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
        bnb.optim.AdamW8bit,
        torchao_adam,
    ],
)
def test_state_is_sized_without_touching_the_optimizer(build):
    params = [nn.Parameter(torch.ones(shape)) for shape in ((512, 1024), (64, 64, 3, 3), (8192,))]
    optimizer = build(params)
    before = len(optimizer.state)
    sizes = state_per_element(optimizer)
    assert len(optimizer.state) == before
    for param in params:
        assert param.grad is None and bool((param == 1).all())
        param.grad = torch.ones_like(param)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    for param in params:
        tensors = [t for t in tree_leaves(optimizer.state[param]) if isinstance(t, torch.Tensor) and t.ndim]
        assert sizes[id(param)] * param.numel() == pytest.approx(sum(map(stored_bytes, tensors)), rel=0.01)


def test_an_optimizer_that_cannot_be_tried_is_taken_to_be_large():
    class Wrapper(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.inner = torch.optim.Adam(params)

    class Secretive(torch.optim.SGD):
        def step(self, closure=None):
            self.momenta = [param.grad.clone() for param in self.param_groups[0]["params"]]

    for kind in (Wrapper, Secretive):
        state, remark = auto_stage._state_of([kind([param := nn.Parameter(torch.ones(3))])])
        assert state == {id(param): 16} and f"{kind.__name__} (assuming 16 bytes" in remark


def test_the_limits_of_nested_control_groups_count(tmp_path):
    files = {
        "job/memory.max": "1000",
        "job/memory.stat": "anon 300\nfile 600\nshmem 50\nanon_thp 7\n",
        "job/step/memory.max": "max",
        "job/step/memory.stat": "anon 100\n",
        "memory/memory.limit_in_bytes": "500",
        "memory/memory.stat": "rss 1\ntotal_rss 80\ntotal_rss_huge 9\n",
        "membership": "0::/job/step\n4:memory:/docker/abc\n3:cpu:/\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(_left_in_cgroups(tmp_path / "membership", tmp_path)) == [650, 420]


def test_cpu_ranks_divide_the_host_and_count_the_model_as_theirs():
    with mock.patch.object(free_memory, "available_bytes", lambda: 4000):
        assert RankMemory(torch.device("cpu"), 4, 4).room_for(nn.Linear(9, 10)) == (1400, 1400)


def test_the_name_and_the_arguments():
    assert make_trainer("ldp_auto").strategy.stage == "auto"
    config = (
        '{"class_path": "lightning_dp.ZeROStrategy", "init_args": {"stage": "%s", "activation_share": 0.2}}'
    )
    for strategy, stage in (
        ("ldp_auto", "auto"),
        (config % "auto", "auto"),
        (config.replace('"%s"', "3"), 3),
    ):
        cli = LightningCLI(Deep, run=False, args=[f"--trainer.strategy={strategy}", "--trainer.logger=false"])
        assert cli.trainer.strategy.stage == stage
    with pytest.raises(ValueError, match=r"`activation_share=1`"):
        ZeROStrategy("auto", activation_share=1)
    with pytest.raises(ValueError, match=r"stage 3 would save little"):
        ZeROStrategy("auto", offload_parameters=True, compression="topk")
    with pytest.raises(ValueError, match=r"`stage='auto'`"):
        DiLoCoStrategy(stage="auto")
    with pytest.raises(TypeError, match=r"DiLoCoStrategy does not take"):
        DiLoCoStrategy(activation_share=0.2)
