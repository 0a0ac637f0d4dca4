"""Lightning's bundled callbacks."""

import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks.spike import SpikeDetection
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from tests.support.cases_breadth_layers import OneForward, Validated
from tests.support.training import WIDTH, Case


class Pruning(Case):
    batches = 2

    @classmethod
    def trainer_settings(cls):
        # Only once: on a CPU the reset makes the saved weights follow those of one process from then on.
        pruning = callbacks.ModelPruning(
            "l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=lambda epoch: epoch == 0
        )
        return {"callbacks": [pruning], "max_epochs": 3}


class StochasticAveragingWithBatchNorm(OneForward):
    batches = 2

    def build(self):
        self.blocks[1].insert(2, nn.SyncBatchNorm(WIDTH + 7))

    @classmethod
    def trainer_settings(cls):
        averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
        return {"callbacks": [averaging], "max_epochs": 4}


class AveragingWithBuffers(OneForward, Validated):
    batches = 3
    build = StochasticAveragingWithBatchNorm.build

    @classmethod
    def trainer_settings(cls):
        return {"callbacks": [callbacks.WeightAveraging()], "max_epochs": 2}


class BackboneThawedWithGrowingAccumulation(Case):
    batches = 4

    @property
    def backbone(self):
        return self.blocks

    @classmethod
    def trainer_settings(cls):
        scheduler = callbacks.GradientAccumulationScheduler({1: 3, 2: 2})
        return {"callbacks": [callbacks.BackboneFinetuning(1), scheduler], "max_epochs": 3}

    def configure_optimizers(self):
        return self.optimizer(param for param in self.parameters() if param.requires_grad)


class Monitored(Validated):
    """Callbacks that only watch, and a plateau that lowers the rate and then ends the run."""

    batches = 2

    def build(self):
        self.example_input_array = torch.ones(2, WIDTH)

    @classmethod
    def trainer_settings(cls):
        watching = [
            callbacks.EarlyStopping("plateau", patience=2),
            callbacks.LearningRateMonitor("step", log_momentum=True, log_weight_decay=True),
            callbacks.ModelSummary(max_depth=-1),
            callbacks.Timer("00:01:00:00"),
            callbacks.ThroughputMonitor(batch_size_fn=lambda _: 4),
            callbacks.TQDMProgressBar(),
            callbacks.DeviceStatsMonitor(cpu_stats=False),
            SpikeDetection(warmup=100),
        ]
        return {
            "callbacks": watching,
            "max_epochs": 5,
            "logger": CSVLogger("."),
            "log_every_n_steps": 1,
            "enable_progress_bar": True,
            "enable_model_summary": True,
        }

    def validation_step(self, batch):
        super().validation_step(batch)
        self.log("plateau", 1.0, batch_size=1, sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "plateau"}}


class LearningRateFound(Case):
    """The finder picks by rank 0's loss, so all ranks get the same data."""

    batches, lr = 14, 0.02

    def data(self, batch, rank):
        return super().data(batch, 0)

    @classmethod
    def trainer_settings(cls):
        finder = callbacks.LearningRateFinder(1e-4, 0.05, num_training_steps=14, early_stop_threshold=None)
        return {"callbacks": [finder]}

    def optimizer(self, params):
        return torch.optim.AdamW(params, lr=self.lr, eps=0.05)

    def on_train_end(self):
        self.seen.append([self.lr, self.trainer.optimizers[0].param_groups[0]["lr"], self.global_step])


CASES = [
    Pruning,
    StochasticAveragingWithBatchNorm,
    AveragingWithBuffers,
    BackboneThawedWithGrowingAccumulation,
    Monitored,
    LearningRateFound,
]
