"""Rules for the package's layout that `lint-imports` does not check."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from jsonargparse._parameter_resolvers import get_signature_parameters

import lightning_dp
from lightning_dp.strategies.arguments import check_stock_arguments
from tests.support.ranks import run_ranks
from tests.support.training import Case, make_trainer

ROOT = Path(lightning_dp.__file__).parent
STRATEGIES = [getattr(lightning_dp, name) for name in lightning_dp.__all__ if name.endswith("Strategy")]
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in ROOT.rglob("*.py")
}


def imports_of(tree):
    """Also those inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in TREES else node.module


def classes():
    return [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_there_are_no_import_cycles():
    graph = {name: set(imports_of(tree)) for name, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= TREES.keys()


def test_no_class_name_is_defined_twice():
    counts = Counter(node.name.lstrip("_") for node in classes())
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_has_few_bases_and_shows_every_argument(strategy):
    assert sum(cls.__module__.startswith("lightning_dp.") for cls in strategy.__mro__) <= 4
    shown = inspect.signature(strategy).parameters.keys()
    only_for_stock_configs = inspect.signature(check_stock_arguments).parameters.keys() | {"compression"}
    assert {each.name for each in get_signature_parameters(strategy)} - shown <= only_for_stock_configs
    assert re.findall(r"^    \**(\w+):", strategy.__doc__, re.M) == list(shown)


def test_every_public_class_says_what_it_is_for():
    assert [node.name for node in classes() if node.name[0] != "_" and not ast.get_docstring(node)] == []


def functions_of_torch():
    """Those of its loaded modules and of their classes, by name."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    values = [value for module in modules for value in list(vars(module).values())]
    owners = {id(each): each for each in (*modules, *(v for v in values if issubclass(type(v), type)))}
    return {
        (owner.__name__, name, key): value
        for key, owner in owners.items()
        for name, value in list(vars(owner).items())
        if callable(value) and not issubclass(type(value), type)
    }


def steady_ddp_step(transport):
    files, changed, is_on = set(), set(), False
    before = functions_of_torch()

    def changes():
        now = functions_of_torch()
        return {key[:2] for key in before if now.get(key) is not before[key]}

    def note(frame, event, _):
        if is_on and event == "call" and Path(frame.f_code.co_filename).is_relative_to(ROOT):
            files.add(frame.f_code.co_filename)

    class Observed(Case):
        def on_train_batch_start(self, _, index):
            nonlocal is_on
            if index == 2:
                changed.update(changes())
            is_on = index == 3

    threading.setprofile(note)
    sys.setprofile(note)
    make_trainer(lightning_dp.BucketedDDPStrategy(transport=transport)).fit(Observed(2))
    sys.setprofile(None)
    return files, changed, changes()


@pytest.mark.parametrize("transport", ["auto", "native"])
def test_a_ddp_step_enters_few_files_and_leaves_torch_as_it_was(transport):
    def run():
        make_trainer().fit(Case())  # torch and Lightning patch some of torch themselves
        return steady_ddp_step(transport)

    for files, during, after in run_ranks(2, run):
        assert 5 < len(files) <= 16, sorted(files)
        assert {owner for owner, _ in during} == {"ProcessGroup"}  # see `PROCESS_WIDE`
        assert after == set()


IMPORT = """
import sys, lightning.pytorch.cli as cli

class OldFinder:
    def find_module(self, name, path=None): ...

def snapshot():
    return [dict(vars(each)) for each in (cli, cli.LightningCLI, cli.LightningArgumentParser)]

before, loaded = snapshot(), set(sys.modules)
for name in [name for name in loaded if "._fully_shard" in name]:
    sys.modules[name] = None  # as if torch had renamed them
sys.meta_path.insert(0, OldFinder())
import lightning_dp, lightning_dp.cli
lightning_dp.FSDP2Strategy()
assert snapshot() == before
assert not [name for name in sys.modules.keys() - loaded if name.startswith("torch.distributed.fsdp")]
assert "pytorch_lightning" not in sys.modules
import pytorch_lightning as pl  # the names are registered there too
print(type(pl.Trainer(strategy="ldp_zero2", accelerator="cpu", logger=False).strategy).__module__)
"""


def test_the_import_needs_no_private_fsdp2_and_leaves_lightning_cli_alone():
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True, timeout=240)
    assert done.stdout.strip() == "lightning_dp.pl.strategies.zero", done.stderr
