"""Save here, resume there."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_dp import FSDP2Strategy
from lightning_dp.checkpoint import boxes
from lightning_dp.checkpoint.opening import open_checkpoint
from tests.support.optimizers import NormalisedSGD
from tests.support.ranks import run_ranks
from tests.support.training import (
    WIDTH,
    Case,
    make_strategy,
    make_trainer,
    weights_of,
)

ENGINES = {
    "ddp": (0, {}),
    "zero1": (1, {}),
    "zero2": (2, {}),
    "zero3": (3, {}),
    "zero2_cpu": (2, {"offload_optimizer": "cpu"}),
    "zero3_nvme": (3, {"offload_optimizer": "nvme", "offload_parameters": "nvme", "offload_dir": "."}),
}
STRATEGIES = (*ENGINES, "fsdp2")
FORMATS = ("full", "sharded")


def strategy_named(name, **settings):
    if name == "stock":
        return "auto"
    if name == "fsdp2":
        return FSDP2Strategy(timeout=60, **settings)
    stage, own = ENGINES[name]
    return make_strategy(stage, bucket_cap_mb=4 / 1024, transport="p2p", **own, **settings)


def train(case, name, settings=None, resume=None, save=None, **trainer):
    """Fit on this rank. `save` is a path for the end of each epoch, or a `ModelCheckpoint`."""
    model = case(dist.get_world_size() if dist.is_initialized() else 1)
    if save is not None:
        if not isinstance(save, ModelCheckpoint):
            save = ModelCheckpoint(save.parent, save.stem, enable_version_counter=False)
        trainer |= {"enable_checkpointing": True, "callbacks": [*trainer.get("callbacks", []), save]}
    trainer = make_trainer(strategy_named(name, **settings or {}), **trainer)
    trainer.fit(model, ckpt_path=resume, weights_only=True)
    return trainer


def final_weights(*args, **kwargs):
    weights = train(*args, **kwargs).lightning_module.state_dict()
    return {key: (v.full_tensor() if isinstance(v, DTensor) else v).clone() for key, v in weights.items()}


def assert_close(actual, expected, tolerance=1e-5, label=""):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{label}: {text}"
    )


class Saved(Case):
    batches = 4

    def build(self):
        self.spare = nn.Linear(WIDTH, 2)  # never gets optimizer state
        self.scale = nn.Parameter(torch.ones(1))
        self.transposed = nn.Parameter(torch.randn(3, 90).t())
        self.blocks[0][0].requires_grad_(False)
        self.blocks[2][2].weight = self.blocks[1][2].weight

    def forward(self, *args):
        return super().forward(*args) * self.scale + self.transposed.square().mean(0)

    def loss(self, batch, rank):
        # The same six batches, however many ranks share them.
        shares = range(rank, 6, self.world_size)
        return sum(Case.loss(self, batch, share) for share in shares) / len(shares)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), "interval": "step"}
        ]


class SavedWholeTensors(Saved):
    def optimizer(self, params):
        return NormalisedSGD([param for param in params if param.ndim])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One epoch of `Saved`, by strategy and format, each from its own number of ranks."""
    folder = tmp_path_factory.mktemp("saved")
    paths = {key: folder / f"{'-'.join(key)}.ckpt" for key in itertools.product(STRATEGIES, FORMATS)}

    def save(keys):
        boxes.PART_BYTES = 256  # so that tensors travel and are stored in several parts
        for name, kind in keys:
            train(Saved, name, {"state_dict_type": kind}, save=paths[name, kind])

    for world_size in (1, 2, 3):
        run_ranks(world_size, save, list(paths)[world_size - 1 :: 3])
    paths["stock", "full"] = folder / "stock.ckpt"
    run_ranks(None, lambda: train(Saved, "stock", save=paths["stock", "full"]) and None)
    return paths


@pytest.mark.quick
@pytest.mark.parametrize("name", STRATEGIES)
def test_the_file_is_what_stock_lightning_writes(saved, name):
    ours, stock = (torch.load(saved[key, "full"], weights_only=True) for key in (name, "stock"))
    assert ours.keys() - stock.keys() == {"lightning_dp"}
    assert ours["lightning_dp"]["format_version"] == 2
    for key in ("state_dict", "optimizer_states"):
        assert_close(ours[key], stock[key])
    weights = ours["state_dict"]
    assert list(weights) == list(stock["state_dict"])
    assert weights["blocks.1.2.weight"].data_ptr() == weights["blocks.2.2.weight"].data_ptr()
    assert_close(
        weights_of(Saved.load_from_checkpoint(saved[name, "full"], weights_only=True)), dict(weights), 0
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", STRATEGIES)
def test_torch_reads_the_folder_by_parameter_name(saved, name):
    stock = torch.load(saved["stock", "full"])
    expected = {
        "state_dict": dict(stock["state_dict"]),
        "optimizer_0": {"state": {"transposed": stock["optimizer_states"][0]["state"][1]}},
    }
    loaded = torch.utils._pytree.tree_map(torch.zeros_like, expected)
    dcp.load(loaded, checkpoint_id=saved[name, "sharded"], no_dist=True)
    assert_close(loaded, expected)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_resume_under_any_strategy_and_world_size(saved, world_size):
    # Each pair of strategies is tried in one format and at one size.
    pairs = [
        (saved.get((saver, FORMATS[(row + column) % 2]), saved[saver, "full"]), name)
        for (row, saver), (column, name) in itertools.product(
            enumerate((*STRATEGIES, "stock")), enumerate(STRATEGIES)
        )
        if (row + column) % 3 == world_size - 1
    ]

    def resume():
        return [final_weights(Saved, name, resume=path, max_epochs=2) for path, name in pairs]

    (expected,) = run_ranks(None, final_weights, Saved, "stock", max_epochs=2)
    for results in run_ranks(world_size, resume, deadline=180):
        for pair, weights in zip(pairs, results, strict=True):
            assert_close(weights, expected, label=pair)


@pytest.mark.quick
def test_a_stock_trainer_resumes_our_files(saved):
    def resume():
        paths = [None, *(saved[name, "full"] for name in STRATEGIES)]
        return [final_weights(Saved, "stock", resume=path, max_epochs=2) for path in paths]

    expected, *results = run_ranks(None, resume)[0]
    assert_close(results, [expected] * len(STRATEGIES))


@pytest.mark.parametrize("kind", FORMATS)
def test_state_that_one_rank_holds_whole_moves_between_world_sizes(tmp_path, kind):
    path = tmp_path / "saved.ckpt"
    run_ranks(3, final_weights, SavedWholeTensors, "zero1", {"state_dict_type": kind}, save=path)
    (expected,) = run_ranks(None, final_weights, SavedWholeTensors, "stock", max_epochs=2)
    for weights in run_ranks(2, final_weights, SavedWholeTensors, "zero3", resume=path, max_epochs=2):
        assert_close(weights, expected)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_resume_is_bit_exact(tmp_path, name):
    precisions = ("32-true", "bf16-true") if STRATEGIES.index(name) % 2 else ("bf16-true", "32-true")

    def check():
        for kind, precision in zip(FORMATS, precisions, strict=True):
            case = SavedWholeTensors if name == "zero1" else Saved
            run = {"settings": {"state_dict_type": kind}, "precision": precision, "gradient_clip_val": 0.5}
            save = ModelCheckpoint(tmp_path / kind / precision, "{epoch}", save_top_k=-1)
            expected = final_weights(case, name, save=save, max_epochs=2, **run)
            resumed = final_weights(case, name, resume=f"{save.dirpath}/epoch=0.ckpt", max_epochs=2, **run)
            assert_close(resumed, expected, 0, (kind, precision))

    run_ranks(3, check)


def test_optimizer_state_follows_names_when_the_order_changes(saved):
    class Reversed(Saved):
        def optimizer(self, params):
            return super().optimizer(list(params)[::-1])

    def check():
        expected = final_weights(Saved, "zero2", max_epochs=2)
        for kind in FORMATS:
            assert_close(
                final_weights(Reversed, "zero2", resume=saved["zero3", kind], max_epochs=2), expected
            )

    run_ranks(2, check)


@pytest.mark.parametrize("kind", FORMATS)
def test_compiled_submodules_have_plain_keys(tmp_path, saved, kind):
    class Compiled(Saved):
        def build(self):
            super().build()
            self.spare = torch.compile(self.spare, backend="eager")
            self.head = torch.compile(self.head, backend="eager")

    def check():
        settings, path = {"state_dict_type": kind}, tmp_path / "compiled.ckpt"
        train(Compiled, "zero2", settings, saved["stock", "full"], path, max_epochs=2)
        assert "_orig_mod" not in repr(open_checkpoint(str(path), True))
        assert_close(
            final_weights(Saved, "ddp", resume=path, max_epochs=3), final_weights(Saved, "ddp", max_epochs=3)
        )

    run_ranks(1, check)


@pytest.mark.parametrize("name", ["zero3", "fsdp2"])
def test_a_checkpoint_fills_a_model_from_the_meta_device(tmp_path, saved, name):
    class OnMeta(Saved):
        def build(self):
            super().build()
            self.transposed = nn.Parameter(self.transposed.to("meta"))

    def check():
        resumed = final_weights(OnMeta, name, resume=saved["zero1", "sharded"], max_epochs=2)
        assert_close(resumed, final_weights(Saved, "ddp", max_epochs=2))
        with pytest.raises(ValueError, match="'transposed' was built on the meta device"):
            train(OnMeta, name)

    run_ranks(2, check)
