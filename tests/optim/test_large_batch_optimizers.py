import copy
import runpy

import pytest
import torch
from torch import nn

from lightning_dp import LAMB, LARS
from tests.support.ranks import RankError, run_ranks
from tests.support.stock import TENSOR_PARALLEL, ShardsItself, any_strategy
from tests.support.training import WIDTH, Case, assert_same, make_trainer, weights_of

OPTIMIZERS = {
    "lars": lambda params, lr=0.5: LARS(params, lr=lr, weight_decay=0.1, trust_coefficient=0.05),
    "lamb": lambda params, lr=0.03: LAMB(params, lr=lr, weight_decay=0.1, eps=0.01),
}
each_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)


def parameters(dtype=torch.float64):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((5, 3), (5,), (), (2, 3, 4))]


def take_steps(optimizer, params, steps):
    for step in steps:
        torch.manual_seed(step + 1)
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()


def by_the_book(kind, weight, gradients):
    mean = square = 0
    for step, gradient in enumerate(gradients, 1):
        adapts = weight.ndim > 1
        decay = 0.1 * adapts
        if kind == "lars":
            trust = 0.05 * weight.norm() / (gradient.norm() + decay * weight.norm()) if adapts else 1
            mean = 0.9 * mean + trust * (gradient + decay * weight)
            weight = weight - 0.5 * mean
        else:
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            update = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 0.01) + decay * weight
            weight = weight - 0.03 * (weight.norm() / update.norm() if adapts else 1) * update
    return weight


@pytest.mark.quick
@each_optimizer
@pytest.mark.parametrize("rate_type", [float, lambda lr: torch.tensor(lr, dtype=torch.float64)])
def test_the_update_rule(kind, rate_type):
    params, gradients = parameters(), []
    optimizer = OPTIMIZERS[kind](params, rate_type({"lars": 0.5, "lamb": 0.03}[kind]))
    for step in range(4):
        take_steps(optimizer, params, [step])
        gradients.append([param.grad for param in params])  # which the step must have left alone
    starts = zip(parameters(), zip(*gradients, strict=True), strict=True)
    torch.testing.assert_close(params, [by_the_book(kind, *start) for start in starts])


def test_excluded_groups_get_plain_sgd_and_adam():
    pairs = [
        (LARS, torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        (LARS, torch.optim.SGD, {"lr": 0.1, "momentum": 0.0}),
        (LAMB, torch.optim.Adam, {"lr": 0.1, "eps": 0.01}),
    ]
    for ours, plain, settings in pairs:
        for dtype in (torch.float64, torch.complex64):
            params, expected = parameters(dtype), parameters(dtype)
            groups = [{"params": params, "exclude": True}]
            take_steps(ours(groups, weight_decay=0.5, **settings), params, range(3))
            take_steps(plain(expected, **settings), expected, range(3))
            torch.testing.assert_close(params, expected)


def test_a_group_can_adapt_its_biases():
    _, bias, *_ = parameters()
    before = bias.detach().clone()
    take_steps(LAMB([{"params": [bias], "exclude": False}], lr=0.01), [bias], [0])
    torch.testing.assert_close((bias - before).norm(), 0.01 * before.norm())


@each_optimizer
def test_zero_weights_move_and_zero_or_missing_gradients_do_no_harm(kind):
    zero, still, unused, table = (nn.Parameter(torch.full((2, 2), value)) for value in (0.0, 1.0, 1.0, 1.0))
    optimizer = OPTIMIZERS[kind]([{"params": [zero, still, unused, table], "weight_decay": 0.0}])

    def closure():
        loss = (
            zero.sum() + 0 * still.sum() + nn.functional.embedding(torch.tensor(0), table, sparse=True).sum()
        )
        loss.backward()
        return loss

    assert optimizer.step(closure) == 2
    assert (zero < 0).all() and (still == 1).all() and (unused == 1).all() and unused not in optimizer.state
    assert (table[0] < 1).all() and (table[1] == 1).all()


@each_optimizer
def test_the_state_dict_goes_round(kind):
    params, resumed = parameters(), parameters()
    optimizer, other = OPTIMIZERS[kind](params), OPTIMIZERS[kind](resumed, 9.0)
    take_steps(optimizer, params, range(2))
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with torch.no_grad():
        torch._foreach_copy_(resumed, params)
    take_steps(optimizer, params, range(2, 4))
    take_steps(other, resumed, range(2, 4))
    torch.testing.assert_close(resumed, params, rtol=0, atol=0)


@each_optimizer
def test_a_step_reads_no_device_tensor_on_the_host(kind):
    weight = nn.Parameter(torch.empty(3, 3, device="meta"))  # which has no values to read
    optimizer = OPTIMIZERS[kind]([weight], torch.tensor(0.1))
    take_steps(optimizer, [weight], range(2))
    assert optimizer.state[weight]


@pytest.mark.parametrize(
    ("optimizer", "setting"),
    [
        (LARS, {"lr": -1}),
        (LARS, {"momentum": 1.0}),
        (LARS, {"trust_coefficient": 0}),
        (LAMB, {"lr": "1e-3"}),
        (LAMB, {"betas": (0.9,)}),
        (LAMB, {"betas": 0.9}),
        (LAMB, {"exclude": ["bias"]}),
    ],
)
def test_bad_settings(optimizer, setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}=.* not valid for {optimizer.__name__}"):
        optimizer([{"params": parameters(), **setting}])


class Layerwise(ShardsItself, Case):
    batches, kind = 3, "lars"

    def build(self):
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 18), nn.Tanh(), nn.Linear(18, WIDTH)) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1), nn.Linear(1, 3))  # an empty shard

    def optimizer(self, params):
        return OPTIMIZERS[self.kind](params)


def train(name, strategy=None, ckpt_path=None, save=None, **trainer):
    results = {}
    for kind in OPTIMIZERS:
        model = Layerwise(world_size=2)
        model.kind = kind
        runner = make_trainer(any_strategy(name, **strategy or {}), **trainer)
        runner.fit(model, ckpt_path=ckpt_path and f"{ckpt_path}.{kind}")
        if save:
            runner.save_checkpoint(f"{save}.{kind}")
        results |= {f"{kind}.{key}": value for key, value in weights_of(model).items()}
    return {"weights": results}


def assert_each_matches(world_size, runs):
    expected = run_ranks(None, train, None)[0]
    results = run_ranks(world_size, lambda: [train(*run) for run in runs], deadline=240)
    for run, result in zip(runs, zip(*results, strict=True), strict=True):
        try:
            assert_same(result, expected)
        except AssertionError as error:
            raise AssertionError(f"under {run}: {error}") from None


def test_every_sharding_gives_the_weights_of_one_process():
    offloaded = [
        (2, {"offload_optimizer": "cpu"}),
        (3, {"offload_optimizer": "nvme", "offload_parameters": "nvme", "offload_dir": "."}),
        (1, {"optimizer_sharding": "elementwise"}),  # which is not true of them, and is overruled
    ]
    assert_each_matches(2, [(0,), (1,), (2,), (3,), ("fsdp2",), ("model_parallel",), *offloaded])


def test_tensor_parallel_and_hybrid_sharding_do_too():
    hybrid = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1), **TENSOR_PARALLEL}
    assert_each_matches(
        4, [("fsdp2", TENSOR_PARALLEL), ("fsdp2", hybrid), ("model_parallel", {"tensor_parallel_size": 2})]
    )


def test_bf16_steps_the_masters_and_a_checkpoint_changes_strategy():
    def runs():
        narrow = [train(stage, precision="bf16-true") for stage in (0, 2)]
        train(2, save="zero")
        train("fsdp2", ckpt_path="zero", save="fsdp", max_epochs=2)
        return narrow, train(3, ckpt_path="fsdp", max_epochs=3)

    narrow, resumed = zip(*run_ranks(2, runs, deadline=180), strict=True)
    assert_same(resumed, run_ranks(None, train, None, max_epochs=3)[0])
    torch.testing.assert_close(*narrow[0], rtol=0, atol=0)
    exact = run_ranks(None, train, None)[0]
    torch.testing.assert_close(narrow[0][0], exact, rtol=0, atol=0.02, check_dtype=False)


def test_flat_shards_are_refused():
    with pytest.raises(RankError, match=r"LARS needs each tensor's norm.*ldp_fsdp2"):
        run_ranks(2, train, "flat_fsdp")
    optimizer, flat = LAMB(parameters()), torch.ones(10, requires_grad=True)
    optimizer.param_groups[0]["params"] = [flat]  # as DeepSpeed does
    with pytest.raises(RuntimeError, match="flattened"):
        take_steps(optimizer, [flat], [0])
    take_steps(LAMB([flat]), [flat], [0])
    assert (flat != 1).all()


def test_scaling_beats_no_scaling_in_the_example(pytestconfig):
    example = runpy.run_path(str(pytestconfig.rootpath / "examples/large_batch.py"))
    training, _, test = example["load_data"]()

    def accuracy(name):
        recipe = example["RECIPES"][name]
        assert recipe.batch == 32 * example["BASE_BATCH"]
        model = example["train"](recipe, example["BASE_RATES"][recipe.optimizer], training, 25, 0)
        return example["evaluate"](model, test)[1]

    scaled = [accuracy(f"{optimizer}, linear, warm-up") for optimizer in ("SGD", "LAMB")]
    assert min(scaled) > max(94, accuracy("SGD, not scaled") + 3)
