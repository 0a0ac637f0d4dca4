"""Stage 3: what is gathered when, how a model is built, and how it is used afterwards."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn

from lightning_dp.engine.zero3.units import unit_of
from lightning_dp.model.policies import find_blocks
from tests.engine.test_engine import ONE_BLOCK, Wide, seen_by_rank_zero
from tests.support.ranks import RankError, run_ranks
from tests.support.training import (
    STAGES,
    WIDTH,
    Case,
    assert_matches_one_process,
    assert_same,
    block,
    fit,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)


def whole_elements(params):
    """How many elements of these parameters this rank holds in whole tensors."""

    def is_whole(param):
        unit = unit_of(param)
        return not param.is_meta and (unit is None or unit.places[id(param)][0].full is not None)

    return sum(param.numel() for param in params if is_whole(param))


@pytest.mark.quick
@pytest.mark.parametrize(("overlap", "blocks"), [(True, 2), (False, 1)])
def test_a_block_and_the_next_are_gathered_in_both_directions(overlap, blocks):
    class Watching(Wide):
        def on_train_start(self):
            middle = self.blocks[self.order[4]]
            middle.register_forward_pre_hook(lambda *_: self.note())
            middle[0].weight.register_hook(lambda _: self.note())

        def note(self):
            self.seen.append([at for at in self.order if whole_elements(self.blocks[at].parameters())])

    forward, backward = seen_by_rank_zero(Watching, 3, {**ONE_BLOCK, "overlap": overlap})[-2:]
    assert forward == [7, 4][:blocks]
    assert backward == [1, 7][-blocks:]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_graph_keeps_no_weights(precision):
    class Measuring(Wide):
        def training_step(self, batch):
            with torch.profiler.profile(profile_memory=True) as profile:
                loss = super().training_step(batch)
            events = profile.profiler.kineto_results.events()
            self.seen = sum(event.nbytes() for event in events if event.name() == "[memory]")
            return loss

        def data(self, batch, rank):
            return [tensor[:1] for tensor in super().data(batch, rank)]

    assert seen_by_rank_zero(Measuring, 3, precision=precision) < 0.1 * 4 * 16 * WIDTH * 2048


def test_small_parameters_stay_whole_and_frozen_ones_are_sharded():
    class Watching(Case):
        def build(self):
            self.blocks[0].requires_grad_(False)

        def on_train_end(self):
            self.seen = [name for name, param in self.named_parameters() if unit_of(param) is None]

    whole = seen_by_rank_zero(Watching, 3, {"persistence_threshold": 100})
    assert whole == [name for name, param in Case().named_parameters() if param.numel() < 100]


class BuiltLate(Case):
    """Its layers are built in `configure_model`, where the most that this rank ever holds is noted."""

    most_held = 0

    def build(self):
        self.blocks = nn.ModuleList()

    def configure_model(self):
        if len(self.blocks):
            return
        torch.manual_seed(1 + self.global_rank)
        for _ in range(12):
            self.blocks.append(block())
            self.note()
        self.blocks[5][0].weight = self.blocks[0][0].weight
        self.initialise()

    def initialise(self):
        for layer in self.blocks:
            nn.init.orthogonal_(layer[0].weight, 0.5)
            layer[2].weight.data.mul_(0.5)
            self.note()

    def note(self):
        self.most_held = max(self.most_held, whole_elements(self.blocks.parameters()))

    def on_train_start(self):
        if self.trainer.world_size > 1:
            assert 0 < self.most_held < 0.3 * sum(param.numel() for param in self.blocks.parameters())


class LoadedOnRankZero(BuiltLate):
    def initialise(self):
        if self.global_rank == 0:
            shapes = {
                name: param.shape for name, param in self.blocks.named_parameters(remove_duplicate=False)
            }
            self.blocks.load_state_dict({name: 0.1 * torch.randn(shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("case", [BuiltLate, LoadedOnRankZero])
def test_a_model_built_in_configure_model_is_never_whole(case):
    assert_same(run_ranks(3, fit, case, 3, 3), one_process(case, 3))


class OnMeta(BuiltLate):
    def configure_model(self):
        with torch.device("meta"):
            self.blocks.extend(block() for _ in range(12))
        self.blocks[5][0].weight = self.blocks[0][0].weight
        self.blocks[-1].reset_parameters = self.note
        torch.manual_seed(1 + self.global_rank)

    def on_train_start(self):
        if self.trainer.strategy.stage == 3:
            super().on_train_start()


def test_a_meta_model_is_initialised_by_its_own_rules_and_keeps_its_ties():
    class Eager(BuiltLate):
        def configure_model(self):
            self.blocks.extend(block() for _ in range(12))
            self.blocks[5][0].weight = self.blocks[0][0].weight
            torch.manual_seed(1)
            for module in self.blocks.modules():
                if isinstance(module, nn.Linear):
                    module.reset_parameters()

    expected = one_process(Eager, 2)
    for stage in (1, 3):
        assert_same(run_ranks(2, fit, OnMeta, 2, stage), expected)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_meta_parameter_that_nothing_initialises_is_named(stage):
    class Forgotten(Case):
        def configure_model(self):
            self.table = nn.Parameter(torch.empty(50, device="meta"))

    with pytest.raises(RankError, match=r"'table' was built on the meta device"):
        run_ranks(2, fit, Forgotten, 2, stage)


def test_a_model_cast_in_configure_model_keeps_its_values():
    class Cast(BuiltLate):
        def initialise(self):
            self.double()

    assert_same(run_ranks(2, fit, Cast, 2, 3), one_process(Cast, 2))


def test_weight_norm_on_a_parameter_that_is_sharded_already():
    class Normed(BuiltLate):
        def initialise(self):
            nn.utils.parametrizations.weight_norm(self.blocks[1][0])

    assert_same(run_ranks(2, fit, Normed, 2, 3), one_process(Normed, 2))


@pytest.mark.parametrize(("source", "target"), [(1, 2), (1, 11), (11, 1)])
def test_a_tie_through_data_holds(source, target):
    class Tied(BuiltLate):
        def initialise(self):
            self.blocks[target][2].weight.data = self.blocks[source][2].weight.data

    assert_same(run_ranks(2, fit, Tied, 2, 3), one_process(Tied, 2))


def test_weights_changed_on_one_rank_only_are_named():
    class Lonely(Case):
        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                self.head.weight.data.mul_(2)

    with pytest.raises(RankError, match=r"'head.weight' were changed on some ranks only"):
        run_ranks(2, fit, Lonely, 2, 3)


def test_ranks_may_diverge_before_a_metric_or_a_sync_batchnorm():
    class Diverging(Case):
        def build(self):
            self.norm, self.metric = nn.SyncBatchNorm(WIDTH), torchmetrics.MeanMetric()

        def features(self, x, batch=0, rank=0):
            x = self.blocks[0](x)
            return self.norm(self.blocks[1](x) if rank == 0 else x)

        def on_train_end(self):
            if self.global_rank == 0:
                self.blocks[2](self.data(0, 0)[0])
            self.metric.update(self.global_rank)
            self.seen = self.metric.compute()

    first, second = run_ranks(2, fit, Diverging, 2, 3, {"bucket_cap_mb": 25}, deadline=30)
    assert first["seen"] == 0.5
    assert_same([second], first, tolerance=0)


def test_a_model_that_stays_sharded_after_fit_is_usable():
    def use_afterwards():
        model, distributed = Case(2), dist.is_initialized()
        trainer = make_trainer(make_strategy(3, unshard_after_run=False) if distributed else "auto")
        trainer.fit(model)
        x = model.data(0, 0)[0]
        seen = [model(x).detach(), copy.deepcopy(model)(x).detach()]
        if distributed:
            assert whole_elements(model.blocks.parameters()) < 1000
        with trainer.strategy.full_parameters() if distributed else torch.no_grad():
            if trainer.is_global_zero:
                torch.save(model, file := io.BytesIO())
                file.seek(0)
                assert torch.equal(torch.jit.script(model.blocks[0])(x), model.blocks[0](x))
                assert torch.equal(torch.load(file, weights_only=False)(x), model(x))
                gc.collect()  # the scripted block, which holds the weights for as long as it lives
            model.head.weight.data.add_(1)
        if distributed:
            assert whole_elements(model.blocks.parameters()) < 100
        return {"weights": weights_of(model.double()), "seen": seen}

    assert_same(run_ranks(2, use_afterwards), run_ranks(None, use_afterwards)[0])


def test_a_rank_that_reads_alone_after_fit_is_told_what_to_do():
    def read_alone():
        make_trainer(make_strategy(3, unshard_after_run=False)).fit(model := Case(2))
        if dist.get_rank() == 0:
            model.state_dict()

    with pytest.raises(RankError, match=r"' is sharded.*full_parameters"):
        run_ranks(2, read_alone)


@pytest.mark.parametrize("stage", STAGES)
def test_evaluation_in_inference_mode_as_on_nccl(stage):
    class Evaluating(Case):
        val_dataloader = Case.train_dataloader

        def validation_step(self, batch):
            with torch.inference_mode():
                self.seen.append(self.loss(batch, 0).item())

    assert_matches_one_process(Evaluating, stage, trainer={"max_epochs": 2})


def test_a_weight_stepped_between_forward_and_backward_raises_as_in_one_process():
    class Stale(Case):
        def build(self):
            self.automatic_optimization = False

        def training_step(self, batch):
            first, second = self.loss(batch, 0), self.loss(batch, 1)
            self.manual_backward(first)
            self.optimizers().step()
            self.manual_backward(second)

    with pytest.raises(RankError, match="modified by an inplace operation"):
        run_ranks(2, fit, Stale, 2, 3)


@pytest.mark.parametrize("policy", [{nn.Linear}, ["Sequential", "Linear"]])
def test_wrap_policies(policy):
    assert_matches_one_process(Case, 3, strategy={"auto_wrap_policy": policy})


def test_blocks_are_the_repeated_layers_or_what_hugging_face_names():
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    stacks = nn.ModuleDict(
        {"stack": nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), "head": nn.Linear(4, 2)}
    )
    assert find_blocks(stacks, None) == list(stacks["stack"].layers)
    stacks._no_split_modules = ["MultiheadAttention"]
    assert find_blocks(stacks, None) == [layer.self_attn for layer in stacks["stack"].layers]
