"""Run a program as one rank, or in one stock process that plays all ranks."""

import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from lightning_dp.cli import main as command
from tests.programs.actions import VERBS, PlantedError
from tests.programs.grammar import BATCHES, EPOCHS
from tests.support import thresholds
from tests.support.optimizers import GloballyNormalisedSGD, MomentumByNorm
from tests.support.training import Case, make_strategy, make_trainer, weights_of

OPTIMIZERS = {
    "adam": lambda params: torch.optim.AdamW(params, lr=0.02, eps=0.05, weight_decay=0.1),
    "sgd": lambda params: torch.optim.SGD(params, lr=0.02, momentum=0.8, weight_decay=0.1),
    "per tensor": MomentumByNorm,
    "coupled": GloballyNormalisedSGD,
}


class Interpreter(Case):
    def __init__(self, program, rank, folder, notes):
        """`rank` is None in the one process."""
        super().__init__(program.world_size)
        self.program, self.rank, self.folder, self.notes = program, rank, folder, notes
        self.is_parallel = rank is not None
        self.batch = self.first_epoch = 0

    def plays(self, rank):
        return self.rank in (None, rank)

    def full_parameters(self):
        return self.trainer.strategy.full_parameters() if self.is_parallel else nullcontext()

    def saved_weights(self):
        self.notes["saves"][None] += 1
        path = self.folder / f"{self.notes['saves'][None]}.ckpt"
        self.trainer.save_checkpoint(path)
        if path.is_dir():
            with redirect_stdout(None):
                command(["export", str(path), str(path := path.with_suffix(f".{self.rank}.pt"))])
        saved = torch.load(path, weights_only=True)
        return torch.cat([value.flatten() for _, value in sorted(saved["state_dict"].items())])

    def act(self, hook, is_due=None):
        for position, action in enumerate(self.program.actions):
            is_now = is_due(action.batch) if is_due else action.batch == self.batch
            if action.hook == hook and is_now and (not action.alone or self.is_lone_rank(hook)):
                seen = VERBS[action.verb].run(self, self.get_submodule(action.layer))
                if seen is not None:
                    key = (position, self.batch)
                    self.notes["seen"][key] = torch.as_tensor(seen).detach().double().cpu().clone()

    def is_lone_rank(self, hook):
        has_batch = self.batch % BATCHES < self.length(self.program.lone_rank)
        return self.plays(self.program.lone_rank) and (has_batch or hook != "training_step")

    def aimed_at(self, rank, verb):
        """The actions that change this batch's loss on `rank`."""
        own = (a for a in self.program.actions if not a.alone or rank == self.program.lone_rank)
        return [action for action in own if action.verb == verb and action.batch == self.batch]

    def length(self, rank):
        return BATCHES - self.program.missing_batches * (rank == self.program.lone_rank)

    def features(self, x, batch=0, rank=None):
        for number, block in enumerate(self.blocks):

            def is_aimed_here(verb, prefix=f"blocks.{number}"):
                return any(action.layer.startswith(prefix) for action in self.aimed_at(rank, verb))

            if batch is None or not is_aimed_here("skip_block"):
                x = x + block(x)
            if batch is not None and is_aimed_here("fail_in_forward"):
                raise PlantedError
            if batch is not None and is_aimed_here("fail_in_backward") and x.requires_grad:
                x.register_hook(VERBS["fail"].run)
        return x

    def forward(self, x, batch=None, rank=None):
        return super().forward(x, batch, rank)

    def data(self, batch, rank):
        generator = torch.Generator().manual_seed(10 * batch + rank)
        like = self.head.bias
        dtype = torch.bfloat16 if self.program.precision == "bf16-true" else like.dtype
        sizes = (self.head.in_features, self.head.out_features)
        return [
            torch.randn(4, n, generator=generator, dtype=torch.float32).to(self.device, dtype) for n in sizes
        ]

    def loss(self, _, rank):
        if self.batch % BATCHES >= self.length(rank) and not self.is_parallel:
            return None
        try:
            return None if self.aimed_at(rank, "skip_batch") else super().loss(self.batch, rank)
        except PlantedError:
            return None

    def backward(self, loss):
        try:
            loss.backward()
        except PlantedError:
            self.zero_grad()

    def optimizer(self, params):
        return OPTIMIZERS[self.program.optimizer](params)

    def train_dataloader(self):
        return DataLoader(range(self.length(self.rank)), batch_size=None)

    def val_dataloader(self):
        return DataLoader(range(1), batch_size=None)

    def on_train_start(self):
        self.batch = BATCHES * (self.first_epoch + self.current_epoch)
        self.act("on_train_start", self.is_in_this_epoch)

    def on_train_batch_start(self, _, index):
        self.batch = BATCHES * (self.first_epoch + self.current_epoch) + index
        self.act("on_train_batch_start")

    def training_step(self, batch):
        self.act("training_step")
        return super().training_step(batch)

    def on_after_backward(self):
        self.act("on_after_backward")

    def on_before_optimizer_step(self, _):
        self.act("on_before_optimizer_step")

    def on_train_batch_end(self, *_):
        self.act("on_train_batch_end")

    def validation_step(self, _):
        every = self.program.validates_every
        self.act("validation_step", lambda batch: batch // every == self.batch // every)
        self.notes["seen"][-1, self.batch] = self(self.data(88, 0)[0]).double().cpu() / 10

    def on_train_epoch_end(self):
        self.act("on_train_epoch_end", self.is_in_this_epoch)

    def on_train_end(self):
        self.act("on_train_end", self.is_in_this_epoch)

    def is_in_this_epoch(self, batch):
        return batch // BATCHES == self.batch // BATCHES


def run(program, rank, folder):
    """What it saw, its last weights, and the library's warnings."""
    notes = {"seen": {}, "saves": Counter()}
    folder.mkdir(exist_ok=True)

    def fit(module, is_second, epochs, ckpt_path=None):
        stage, options = program.stage, program.options
        if is_second and program.second_stage not in (None, stage):
            stage, options = program.second_stage, {}
        if "nvme" in options.values():
            options = options | {"offload_dir": tempfile.gettempdir()}
        every = program.validates_every
        trainer = make_trainer(
            "auto" if rank is None else make_strategy(stage, **options),
            max_epochs=epochs,
            precision=program.precision,
            accumulate_grad_batches=program.accumulation,
            gradient_clip_val=0.5 if program.clips else None,
            num_sanity_val_steps=0,
            inference_mode=False,  # or stock Lightning too would make a new `.data` unfit for training
            **({"val_check_interval": every} if every else {"limit_val_batches": 0}),
        )
        trainer.fit(module, ckpt_path=ckpt_path)
        module.act("after_fit", module.is_in_this_epoch)
        return trainer

    with (
        warnings.catch_warnings(record=True) as caught,
        thresholds.lowered() if program.low_thresholds else nullcontext(),
    ):
        warnings.simplefilter("always")
        module = Interpreter(program, rank, folder, notes)
        trainer = fit(module, False, 1 if program.second_run else EPOCHS)
        if program.second_run == "resume":
            trainer.save_checkpoint(path := folder / "last.ckpt")
            module = Interpreter(program, rank, folder, notes)
            trainer = fit(module, True, EPOCHS, path)
        elif program.second_run:
            module.first_epoch = 1
            trainer = fit(module, True, 1)
        weights = {name: value.double() for name, value in weights_of(module).items()}
        trainer.strategy.barrier()
    ours = [str(each.message) for each in caught if "lightning_dp" in Path(each.filename).parts]
    return {"seen": notes["seen"], "weights": weights, "warnings": ours}
