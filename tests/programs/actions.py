"""What user code does. Each action takes the module and the layer that it is aimed at."""

import copy
import io
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

BETWEEN_STEPS = ("on_train_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end")
AFTER_TRAINING = ("on_train_end", "after_fit")
OUTSIDE_STEPS = (*BETWEEN_STEPS, *AFTER_TRAINING)
BEFORE_THE_UPDATE = ("on_before_optimizer_step",)
ANYWHERE = (*OUTSIDE_STEPS, "training_step", "on_after_backward", *BEFORE_THE_UPDATE, "validation_step")


class Verb(NamedTuple):
    run: Any
    kind: str
    hooks: tuple
    may_be_alone: bool


VERBS = {}


def verb(kind, hooks, may_be_alone=True):
    def register(function):
        VERBS[function.__name__] = Verb(function, kind, hooks, may_be_alone)
        return function

    return register


def pattern(like):
    """The same on all ranks, and far from any trained value."""
    return torch.linspace(-0.4, 0.4, like.numel()).view(like.shape).to(like.device, like.dtype)


# Reads return what they saw.


@verb("read", ANYWHERE)
def clone(_, layer):
    return layer.weight.detach().clone()


@verb("read", ANYWHERE)
def norm(_, layer):
    return layer.weight.norm().item() / 10


@verb("read", ANYWHERE)
def row_as_numbers(_, layer):
    return layer.weight.data[1].tolist()


@verb("read", ANYWHERE)
def state_dict(module, _):
    return torch.cat([value.flatten() for value in module.state_dict().values()])


@verb("read", ANYWHERE)
def deepcopy(_, layer):
    return copy.deepcopy(layer).weight.detach()


@verb("read", ANYWHERE)
def pickle(_, layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).weight.detach()


@verb("read", (*OUTSIDE_STEPS, *BEFORE_THE_UPDATE))
@torch.no_grad()
def forward(module, _):
    return module(module.data(77, 0)[0]) / 10


@verb("read", BEFORE_THE_UPDATE)
def gradient(_, layer):
    return 0.0 if layer.weight.grad is None else layer.weight.grad.clone()


@verb("read", ("on_train_batch_end", "on_train_epoch_end", *AFTER_TRAINING))
def optimizer_state_dict(module, _):
    states = module.trainer.optimizers[0].state_dict()["state"].values()
    return sum(float(value.float().norm()) for state in states for value in state.values() if value.ndim) / 50


# Writes to weights.


@verb("write", ANYWHERE)
@torch.no_grad()
def scale(_, layer):
    layer.weight.mul_(0.5)


@verb("write", ANYWHERE)
def scale_data(_, layer):
    layer.weight.data.mul_(0.5)


@verb("write", ANYWHERE)
def assign_data(_, layer):
    layer.weight.data = layer.weight.data * -0.5


@verb("write", ANYWHERE)
def set_rows(_, layer):
    layer.weight.data[-2:] = 0.25


@verb("write", ANYWHERE)
def swap_rows(_, layer):
    layer.weight.data[:] = layer.weight.data.flip(0)


@verb("write", ANYWHERE)
def initialise(_, layer):
    nn.init.constant_(layer.bias, 0.25)
    nn.init.eye_(layer.weight)


@verb("write", ANYWHERE)
def load(_, layer):
    layer.load_state_dict({name: pattern(param) for name, param in layer.named_parameters()})


@verb("write", ANYWHERE)
def write_through_state_dict(_, layer):
    layer.state_dict()["weight"].clamp_(-0.1, 0.1)


@verb("write", ANYWHERE)
@torch.no_grad()
def scale_all(module, _):
    torch._foreach_mul_(list(module.parameters()), 0.75)


# One rank has new values, and all get them.


@verb("broadcast", ANYWHERE, may_be_alone=False)
def load_and_broadcast(module, layer):
    if module.plays(module.program.lone_rank):
        load(module, layer)
    for param in layer.parameters() if module.is_parallel else ():
        dist.broadcast(param.data, module.program.lone_rank)


@verb("broadcast", ANYWHERE, may_be_alone=False)
@torch.no_grad()
def sum_in_the_background(module, layer):
    if module.is_parallel:
        dist.all_reduce(layer.weight, async_op=True).wait()
    else:
        layer.weight.mul_(module.world_size)
    layer.weight.div_(4)


@verb("broadcast", ANYWHERE, may_be_alone=False)
def sum_over_ranks(module, layer):
    if module.is_parallel:
        dist.all_reduce(layer.weight.data)
    else:
        layer.weight.data.mul_(module.world_size)
    layer.weight.data.div_(4)


@verb("broadcast", OUTSIDE_STEPS, may_be_alone=False)
def write_in_full_parameters(module, layer):
    with module.full_parameters():
        if module.plays(module.program.lone_rank):
            set_rows(module, layer)


# Writes to gradients.


def with_gradient(function):
    def run(module, layer):
        if layer.weight.grad is not None:
            function(module, layer.weight)

    run.__name__ = function.__name__
    return run


@verb("write gradient", BEFORE_THE_UPDATE)
@with_gradient
def scale_gradient(_, weight):
    weight.grad.mul_(-3)


@verb("write gradient", BEFORE_THE_UPDATE)
@with_gradient
def assign_gradient(_, weight):
    weight.grad = pattern(weight)


@verb("write gradient", BEFORE_THE_UPDATE)
@with_gradient
def set_gradient_rows(_, weight):
    weight.grad.data[:2] = 0.5


@verb("write gradient", BEFORE_THE_UPDATE)
def drop_gradient(_, layer):
    layer.weight.grad = None


@verb("write gradient", BEFORE_THE_UPDATE)
def zero_gradient(_, layer):
    layer.zero_grad(set_to_none=False)


@verb("write gradient", BEFORE_THE_UPDATE)
def clip_by_hand(module, _):
    nn.utils.clip_grad_norm_(module.parameters(), 0.1)


@verb("write gradient", BEFORE_THE_UPDATE, may_be_alone=False)
@with_gradient
def sum_gradient_over_ranks(module, weight):
    if module.is_parallel:
        dist.all_reduce(weight.grad)
    else:
        weight.grad.mul_(module.world_size)


# The optimizer, and what it trains.


@verb("optimizer", ("on_train_batch_end", "on_train_epoch_end"))
def zero_state(module, layer):
    for value in module.trainer.optimizers[0].state.get(layer.weight, {}).values():
        if value.ndim:
            value.zero_()


@verb("optimizer", ("on_train_batch_end", "on_train_epoch_end"))
def drop_state(module, layer):
    module.trainer.optimizers[0].state.pop(layer.weight, None)


@verb("optimizer", BETWEEN_STEPS, may_be_alone=False)
def reload_state(module, _):
    optimizer = module.trainer.optimizers[0]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@verb("optimizer", (*BETWEEN_STEPS, *BEFORE_THE_UPDATE), may_be_alone=False)
def halve_rate(module, _):
    for group in module.trainer.optimizers[0].param_groups:
        group["lr"] *= 0.5


@verb("freeze", (*BETWEEN_STEPS, "training_step"), may_be_alone=False)
def freeze_or_thaw(module, layer):
    if layer is not module.head:  # or a loss might have no gradient
        layer.requires_grad_(not layer.weight.requires_grad)


@verb("save", (*OUTSIDE_STEPS, *BEFORE_THE_UPDATE), may_be_alone=False)
def save(module, _):
    return module.saved_weights()


# The interpreter looks for these itself, when it computes a rank's loss.

for name in ("skip_batch", "skip_block"):
    VERBS[name] = Verb(None, "skip", ("loss",), may_be_alone=True)
for name in ("fail_in_forward", "fail_in_backward"):
    VERBS[name] = Verb(None, "raise", ("loss",), may_be_alone=True)


class PlantedError(Exception):
    pass


@verb("raise", tuple(hook for hook in ANYWHERE if hook != "after_fit"))
def fail(*_):
    raise PlantedError("the planted error")
