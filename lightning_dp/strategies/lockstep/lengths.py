"""Give the epoch the length of the longest rank's loader, from which Lightning derives its schedule."""

import math
from contextlib import ExitStack

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.strategies._lightning import Trainer
from lightning_dp.strategies.patches import override_on

_UNKNOWN = -1


def agree_on_epoch_length(trainer: Trainer, control: ControlPlane, undo: ExitStack) -> None:
    """Call it before the module's `setup`, which may already ask for `estimated_stepping_batches`."""
    if control.world_size == 1:
        return
    loop, set_up = trainer.fit_loop, trainer.fit_loop.setup_data

    def set_up_data() -> None:
        fetcher = loop._data_fetcher
        with ExitStack() as meanwhile:  # Lightning would check `val_check_interval` against the local length
            override_on(trainer, "check_val_every_n_epoch", None, meanwhile)
            override_on(
                trainer.lightning_module,
                "allow_zero_length_dataloader_with_multiple_devices",
                True,
                meanwhile,
            )
            set_up()
        if loop._data_fetcher is not fetcher:
            own = _UNKNOWN if loop.max_batches == math.inf else int(loop.max_batches)
            lengths = [request.detail for request in control.meet(Intent.SET_UP, detail=own)]
            adopt_length(trainer, math.inf if _UNKNOWN in lengths else max(lengths))

    override_on(loop, "setup_data", set_up_data, undo)


def adopt_length(trainer: Trainer, length: float) -> None:
    loop = trainer.fit_loop
    was_empty, loop.max_batches = loop.max_batches == 0, length
    if length == 0:
        return
    loop._last_train_dl_reload_epoch = trainer.current_epoch
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        if was_empty:  # this rank then votes for every validation
            vars(trainer).update(val_check_batch=None, _last_val_time=-math.inf)
    elif isinstance(interval := trainer.val_check_interval, int):
        if (
            interval > length
            and trainer.check_val_every_n_epoch is not None
            and trainer.limit_val_batches > 0
        ):
            raise ValueError(
                f"`val_check_interval` ({interval}) must be less than or equal to the number of the training "
                f"batches ({length}). To count batches across epochs, set `check_val_every_n_epoch=None`."
            )
        trainer.val_check_batch = interval
    else:
        trainer.val_check_batch = length if length == math.inf else max(1, int(length * interval))
