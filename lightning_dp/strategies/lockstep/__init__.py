"""Make Lightning's loops take the same turns on all ranks, whatever data, losses and logs each has."""

from contextlib import ExitStack
from functools import partial

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.lockstep.layers import meet_before_layer_collectives


def keep_in_step(trainer: Trainer, control: ControlPlane, exact_evaluation: bool, undo: ExitStack) -> None:
    control.milestones, control.idle = 0, False
    meet_before_layer_collectives(trainer.lightning_module, partial(control.meet, Intent.REDUCE), undo)
