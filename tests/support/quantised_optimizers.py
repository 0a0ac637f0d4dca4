"""A model whose gradients are exact at any world size, so that quantised state can be compared bit for bit.

With real gradients, a difference in the last bit may change a code, and a comparison needs a tolerance that
would hide a shard whose blocks are not those of one process.
"""

import bitsandbytes
import torch
import torchao.optim
from torch import nn

from lightning_dp.comm.messages import leaves
from lightning_dp.engine.interop.quantised_state import unpack
from tests.support.training import Case, make_strategy, make_trainer, weights_of

# Rows that divide and that do not, blocks that span rows and ranks, a size that no block divides, shards
# below the libraries' threshold of 4096 elements, and tensors that are below it themselves.
SHAPES = ((96, 64), (64, 68), (71, 61), (2, 2304), (4096,), (16, 16), (300,), (5,))
SETTINGS = {"lr": 0.01, "weight_decay": 0.1}


def optimizer_named(name, **settings):
    library, kind = name.split(".")
    module = torchao.optim if library == "torchao" else bitsandbytes.optim
    return lambda params: getattr(module, kind)(params, **SETTINGS | settings)


class Weight(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.weight = nn.Parameter(values)

    def forward(self, step, offset):
        """Its gradient consists of small multiples of 3/1024, and grows along the tensor."""
        generator, shape = torch.Generator().manual_seed(step), self.weight.shape
        growth = 1 + torch.arange(shape.numel()).view(shape) // 100 % 4
        gradient = (torch.randint(-8, 9, shape, generator=generator) * growth + offset) * 3 / 1024
        return (self.weight.float() * gradient.to(self.weight.device)).sum()


class ExactGradients(Case):
    batches = 2
    compiles = False  # torchao compiles its step for each shape, which takes seconds.

    def __init__(self, make_optimizer, shapes=SHAPES):
        super().__init__()
        del self.head
        self.make_optimizer = make_optimizer
        self.blocks = nn.ModuleList(Weight(torch.randn(shape)) for shape in shapes)

    def training_step(self, batch):
        offset = 2 * self.global_rank - (self.trainer.world_size - 1)  # The offsets sum to zero.
        return sum(block(self.global_step, offset) for block in self.blocks)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def train(model, stage, epochs, settings=None, resume=None, save=None, **trainer):
    """Return the weights, the whole state, and the bytes of state that this rank holds."""
    strategy = "auto" if stage is None else make_strategy(stage, **settings or {})
    trainer = make_trainer(strategy, max_epochs=epochs, **trainer)
    with torch.compiler.set_stance("default" if model.compiles else "force_eager"):
        trainer.fit(model, ckpt_path=resume, weights_only=True)
    if save is not None:
        trainer.save_checkpoint(save)
    (optimizer,) = trainer.optimizers
    held = leaves(unpack(list(dict.values(optimizer.state))))
    tensors = (leaf for path, leaf in held if torch.is_tensor(leaf) and "qmap" not in path[-1])
    return {
        "bytes": sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        "weights": weights_of(model),
        "state": comparable(optimizer.state_dict()["state"]),
    }


def comparable(state):
    """The tensors by their paths, with fp8 codes as bytes."""
    tensors = {str(path): leaf for path, leaf in leaves(unpack(state)) if torch.is_tensor(leaf)}
    return {path: (t.view(torch.uint8) if t.itemsize == 1 else t).cpu() for path, t in tensors.items()}


def assert_equal(result, expected, what):
    for key in ("weights", "state"):
        torch.testing.assert_close(result[key], expected[key], rtol=0, atol=0, msg=lambda m: f"{what}: {m}")
