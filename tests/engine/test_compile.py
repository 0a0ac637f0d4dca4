import shutil
from itertools import product

import pytest
import torch
import torch._inductor.compile_fx  # or each forked rank would take seconds to import it
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from tests.support.ranks import run_ranks
from tests.support.scenarios import Adversarial, Manual
from tests.support.training import (
    WIDTH,
    Case,
    assert_same,
    make_strategy,
    make_trainer,
    one_process,
    weights_of,
)


class Precomputed(Case):
    def train_dataloader(self):
        return iter([self.data(batch, self.global_rank) for batch in range(self.batches)])

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])


class ClipsByHand(Manual):
    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch))
        self.head.weight.grad.mul_(2)
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizers().step()
        self.zero_grad()


def whole_module(model, backend):
    return torch.compile(model, backend=backend)


def each_block(model, backend):
    for position, layer in enumerate(model.blocks):
        model.blocks[position] = torch.compile(layer, backend=backend, fullgraph=True)
    return model


def a_function(model, backend):
    model.features = torch.compile(model.features, backend=backend, fullgraph=True)
    return model


def fit_compiled(case, stage, compile_, backend="aot_eager", **strategy):
    model = case(2)
    make_trainer(make_strategy(stage, **strategy)).fit(compile_(model, backend))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    weights = {name.replace("_orig_mod.", ""): tensor for name, tensor in weights_of(model).items()}
    return {"weights": weights, "seen": []}, graphs


@pytest.mark.parametrize(
    ("stage", "compile_"), [*product((0, 1, 2), (whole_module, each_block, a_function)), (3, each_block)]
)
def test_compiled_without_breaks_or_recompiles(stage, compile_):
    results, graphs = zip(*run_ranks(2, fit_compiled, Precomputed, stage, compile_), strict=True)
    assert_same(results, one_process(Case, 2))
    assert 1 <= graphs[0] <= (2 if compile_ is each_block else 1)  # the first block's input needs no gradient


class Large(Precomputed):
    """Each matrix has more than the MiB below which Dynamo does not split a graph."""

    batches = 3

    def build(self):
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 25_000), nn.Tanh(), nn.Linear(25_000, WIDTH)) for _ in range(3)
        )

    def optimizer(self, params):
        return torch.optim.SGD(params, lr=1e-4)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_reductions_overlap_the_backward_of_a_whole_compiled_module(stage):
    def launched_before_each_graphs_backward():
        model, strategy, launched = Large(2), make_strategy(stage), []

        def backward_compiler(graph, _):
            def run(*inputs):
                whole = sum(type(param.grad) is torch.Tensor for param in model.parameters())
                launched.append((strategy.traffic.collectives, whole))
                return graph(*inputs)

            return make_boxed_func(run)

        model.on_before_backward = lambda _: launched.clear()
        backend = aot_autograd(
            fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward_compiler
        )
        make_trainer(strategy).fit(whole_module(model, backend))
        return launched, weights_of(model)

    class Oracle(Large):
        train_dataloader, training_step = Case.train_dataloader, Case.training_step

    launched, weights = run_ranks(2, launched_before_each_graphs_backward)[0]
    torch.testing.assert_close(weights, one_process(Oracle, 2)["weights"])
    counts, whole_gradients = zip(*launched, strict=True)
    assert len(set(counts)) >= 4
    assert stage < 2 or max(whole_gradients) <= 3  # of 14


def test_a_whole_module_compiled_at_stage_3_breaks_at_its_blocks():
    def train():
        return *fit_compiled(Precomputed, 3, whole_module), list(torch._dynamo.utils.counters["graph_break"])

    results, graphs, breaks = zip(*run_ranks(2, train), strict=True)
    assert_same(results, one_process(Case, 2))
    assert graphs[0] and any("_enter_scope" in reason for reason in breaks[0])


@pytest.mark.parametrize("case", [Adversarial, ClipsByHand])
def test_compiled_manual_optimization(case):
    results, _ = zip(*run_ranks(2, fit_compiled, case, 2, whole_module, "eager"), strict=True)
    assert_same(results, one_process(case, 2))


def test_compiled_with_activation_checkpointing():
    outcomes = run_ranks(
        2, fit_compiled, Precomputed, 2, whole_module, activation_checkpointing_policy={nn.Sequential}
    )
    assert_same([result for result, _ in outcomes], one_process(Case, 2))


def test_compiled_when_weights_are_already_in_flight():
    class CompiledLater(Precomputed):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 2:
                a_function(self, "aot_eager")

    outcomes = run_ranks(2, fit_compiled, CompiledLater, 2, lambda model, _: model)
    assert_same([result for result, _ in outcomes], one_process(Case, 2))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor():
    outcomes = run_ranks(2, fit_compiled, Precomputed, 2, whole_module, "inductor", deadline=300, timeout=300)
    assert_same([result for result, _ in outcomes], one_process(Case, 2))
