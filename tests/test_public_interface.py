"""What programs, configs, checkpoints and job scripts rely on, compared with `data/public_interface.json`.

After adding to the interface, run `python -m tests.test_public_interface` to write that file again.
Nothing that a release had may leave it.
"""

import argparse
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from jsonargparse._parameter_resolvers import get_signature_parameters
from lightning.pytorch.strategies import StrategyRegistry

import lightning_dp
import lightning_dp.compression
import lightning_dp.pl
from lightning_dp import AsyncDPStrategy, DiLoCoStrategy
from lightning_dp.cli import build_parser
from tests.support import process
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_strategy, make_trainer

SNAPSHOT = Path(__file__).with_name("data") / "public_interface.json"
MODULES = (lightning_dp, lightning_dp.pl, lightning_dp.compression)
CLASSES = {name: getattr(module, name) for module in MODULES[::2] for name in module.__all__}
SAVED_RUNS = {
    "zero2": lambda: make_strategy(2, compression="topk"),
    "fsdp2": lambda: make_strategy("fsdp2"),
    "diloco": lambda: DiLoCoStrategy(4, fragments=2, overlap_steps=1, compression="int4"),
    "elastic": lambda: DiLoCoStrategy(2, min_replicas=2),
    "async": AsyncDPStrategy,
}


def is_ours(cls):
    return cls.__module__.startswith("lightning_dp")


def names():
    return {module.__name__: sorted(module.__all__) for module in MODULES}


def arguments():
    """As LightningCLI finds them, which follows `**kwargs`."""

    def describe(cls):
        own = inspect.signature(cls.__init__).parameters.values()
        return {
            "positional": [each.name for each in own if each.kind is each.POSITIONAL_OR_KEYWORD][1:],
            "defaults": {
                each.name: "required" if each.default is inspect.Parameter.empty else repr(each.default)
                for each in get_signature_parameters(cls)
            },
        }

    return {name: describe(cls) for name, cls in CLASSES.items() if not issubclass(cls, Exception)}


def members():
    """Without those that Lightning's or torch's base class has too."""

    def added(cls):
        inherited = {name for base in cls.__mro__ if not is_ours(base) for name in dir(base)}
        return sorted(name for name in set(dir(cls)) - inherited if not name.startswith("_"))

    return {name: added(cls) for name, cls in CLASSES.items()}


def pickled_modules():
    """A checkpoint's hyperparameters may hold an optimizer class or a codec, which pickle finds by module."""
    kinds = (torch.optim.Optimizer, lightning_dp.Codec, Exception)
    return {name: cls.__module__ for name, cls in CLASSES.items() if issubclass(cls, kinds)}


def strategy_names():
    ours = {name: entry for name, entry in StrategyRegistry.items() if name.startswith("ldp_")}
    return {name: [entry["strategy"].__name__, entry["init_params"]] for name, entry in ours.items()}


def command_flags():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: sorted(flag for action in parser._actions for flag in action.option_strings or [action.dest])
        for name, parser in commands.choices.items()
    }


def environment_variables():
    sources = (path.read_text() for path in Path(lightning_dp.__file__).parent.rglob("*.py"))
    return sorted({name for text in sources for name in re.findall(r"LIGHTNING_DP_[A-Z_]+", text)})


def checkpoint_keys():
    def paths(tree, prefix=""):
        """Parameter names and numbers are data, and become `*`."""
        items = tree.items() if isinstance(tree, dict) else enumerate(tree) if type(tree) is list else ()
        for key, value in items:
            path = f"{prefix}/{key if str(key).isidentifier() else '*'}"
            yield path
            yield from paths(value, path)

    def save_each():
        found = {}
        for name, strategy in SAVED_RUNS.items():

            class Saving(Case):
                def on_train_batch_start(self, batch, index):
                    if index == 3:
                        self.trainer.save_checkpoint("keys.ckpt")

            callbacks = [lightning_dp.LRScaling(base_batch_size=2, batch_size=2)]
            if name == "fsdp2":
                callbacks += [lightning_dp.GradientNoiseScale(batch_size=2), lightning_dp.ScalingEfficiency()]
            precision = "bf16-true" if name == "zero2" else "32-true"
            trainer = make_trainer(strategy(), callbacks=callbacks, precision=precision)
            trainer.fit(Saving(2))
            if torch.distributed.get_rank() == 0:
                saved = torch.load("keys.ckpt", weights_only=True)
                found[name] = sorted(set(paths({key: saved[key] for key in ("lightning_dp", "callbacks")})))
        return found

    return run_ranks(2, save_each)[0]


PARTS = [
    names,
    arguments,
    members,
    pickled_modules,
    strategy_names,
    command_flags,
    environment_variables,
    checkpoint_keys,
]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
def test_it_is_as_in_the_snapshot(part):
    assert part() == json.loads(SNAPSHOT.read_text())[part.__name__]


if __name__ == "__main__":
    process.prepare(None)
    SNAPSHOT.write_text(
        json.dumps({part.__name__: part() for part in PARTS}, indent=1, sort_keys=True) + "\n"
    )
