"""The docs' snippets run, their commands parse, and their links lead somewhere."""

import copy
import inspect
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_dp
from lightning_dp import compression
from lightning_dp.cli import build_parser
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
STRATEGY_OF_PAGE = {"diloco": "ldp_diloco", "zero3": "ldp_zero3", "weights": "ldp_fsdp2"}
# in test_migrating.py and quantised/test_pretrained.py
COVERED_ELSEWHERE = ("convert_zero_checkpoint_to_fp32_state_dict", "BitsAndBytesConfig")


def snippets(language):
    return [
        pytest.param(page, text, id=f"{page.stem}-{number}")
        for page in PAGES
        if page.stem != "tutorial"  # Its scripts depend on each other, and test_tutorial.py runs them.
        for number, text in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
        if not any(name in text for name in COVERED_ELSEWHERE)
    ]


class Network(nn.Linear):
    """It stands in for a Hugging Face model too."""

    @classmethod
    def from_pretrained(cls, _):
        return cls(4, 3)

    def save_pretrained(self, folder):
        torch.save(self.state_dict(), folder)


class Toy(pl.LightningModule):
    """Has what the snippets take for granted."""

    def __init__(self, built: bool = False):
        super().__init__()
        self.model, self.tokens_seen = Network(4, 3) if built else None, 0
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def configure_model(self):
        self.model = self.model or Network(4, 3)

    def forward(self, x):
        return self.model(x)

    generate = forward

    def train_dataloader(self):
        return DataLoader(torch.randn(8, 4), batch_size=2)

    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(5, 4), torch.arange(5) % 3), batch_size=2)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def on_the_ranks_here(**settings):
    pl.Trainer(**{"accelerator": "cpu", **copy.deepcopy(settings)})  # as it is written
    here = {"devices": dist.get_world_size(), "num_nodes": 1, "enable_checkpointing": True}
    return make_trainer(**{**settings, **here})


def run_snippet(page, text):
    strategy = STRATEGY_OF_PAGE.get(page.stem, "ldp_ddp")
    model = Toy()
    names = {name: getattr(lightning_dp, name) for name in lightning_dp.__all__} | {
        "Trainer": on_the_ranks_here,
        "ModelCheckpoint": pl.callbacks.ModelCheckpoint,
        "AutoModelForCausalLM": SimpleNamespace(from_pretrained=Network.from_pretrained),
        "F": nn.functional,
        **{"model": model, "pl_module": model, "data": None, "prompt": torch.ones(4)},
    }
    if text.startswith("with trainer"):
        names["trainer"] = make_trainer(strategy)
        names["trainer"].fit(model)
    exec(text, names)
    hooks = {name: value for name, value in names.items() if inspect.isfunction(value) and hasattr(Toy, name)}
    if hooks:
        make_trainer(strategy, max_epochs=3).fit(type("Hooked", (Toy,), hooks)())
    for value in names.values():
        if inspect.isclass(value) and lightning_dp.Codec in value.__bases__:
            make_trainer(lightning_dp.BucketedDDPStrategy(compression=value())).fit(Toy())


@pytest.mark.parametrize(("page", "text"), snippets("python"))
def test_python_runs(page, text):
    trains = re.search(r"\.fit\(|^(with|def|class) ", text, re.M)
    run_ranks(2 if trains else 1, run_snippet, page, text)


@pytest.mark.parametrize(("page", "text"), snippets("yaml"))
def test_yaml_loads(page, text):
    def load():
        Path("config.yaml").write_text(text)
        trainer = make_trainer(
            callbacks=[lightning_dp.ScalingEfficiency(warmup_steps=1, json_path="one.json")]
        )
        trainer.fit(Toy())
        cli = LightningCLI(Toy, args=["--config=config.yaml", "--model.built=true"], run=False)
        return [type(callback).__name__ for callback in cli.trainer.callbacks]

    (callbacks,) = run_ranks(None, load)
    assert set(re.findall(r"- class_path: lightning_dp\.(\w+)", text)) <= set(callbacks)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    for command in re.findall(r"^lightning-dp (.+)", text.replace("\\\n", ""), re.M):
        words = shlex.split(command.partition(" > ")[0].replace(" ... ", " --replicas 2 "), comments=True)
        assert build_parser().parse_args(words).subcommand == words[0]
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            assert anchor in anchors_of(target.read_text()), f"{file}#{anchor}"


def anchors_of(text):
    headings = re.findall(r"^#+ (.+)", text, re.M)
    return [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings] + documented_objects(text)


def documented_objects(text):
    return re.findall(r"^::: (.+)", text, re.M)


def test_the_reference_has_every_public_name_and_command():
    objects = documented_objects((ROOT / "docs/reference/api.md").read_text())
    assert {*lightning_dp.__all__, *compression.__all__} <= {path.rpartition(".")[2] for path in objects}
    commands = re.findall(r"<!-- command: (\w+) -->", (ROOT / "docs/reference/commands.md").read_text())
    assert "{" + ",".join(commands) + "}" in build_parser().format_usage()


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[^)#]+)", PAGES[0].read_text()))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= listed
