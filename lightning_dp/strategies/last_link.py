"""Keep the link of `ModelCheckpoint(save_last="link")` on a whole checkpoint at every moment.

Lightning removes the older checkpoint, then the link, and then makes the new link. After a kill in between,
`ckpt_path="last"` finds nothing, and training starts afresh.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from lightning_dp.checkpoint.storage import Location
from lightning_dp.strategies._lightning import ModelCheckpoint, Trainer
from lightning_dp.strategies.checkpoint_store import CheckpointStore
from lightning_dp.strategies.patches import override_on


def keep_last_link_whole(trainer: Trainer, store: CheckpointStore, undo: ExitStack) -> None:
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint) and saver.save_last == "link":
            remove = partial(_move_links_and_remove, saver, saver._remove_checkpoint)
            override_on(saver, "_remove_checkpoint", remove, undo)
            override_on(saver, "_link_checkpoint", partial(_link, store), undo)


def _link(store: CheckpointStore, trainer: Trainer, filepath: str, linkpath: str) -> None:
    target, place = Location.of(filepath), Location.of(linkpath)
    if trainer.is_global_zero and target != place:
        store.after_saves(partial(place.link_to, target))
    trainer.strategy.barrier()


def _move_links_and_remove(
    saver: ModelCheckpoint, remove: Callable[[Trainer, str], None], trainer: Trainer, filepath: str
) -> None:
    lasts = saver._find_last_checkpoints(trainer) if trainer.is_global_zero else ()
    links = sorted(path for path in lasts if _leads_to(path, filepath))
    for link in trainer.strategy.broadcast(links):
        saver._link_checkpoint(trainer, saver._last_checkpoint_saved, link)
        # A run's first checkpoint does not name the link, so a resume from it would add `last-v1.ckpt`.
        saver.last_model_path = saver.last_model_path or link
    remove(trainer, filepath)


def _leads_to(link: str, target: str) -> bool:
    return os.path.islink(link) and os.path.realpath(link) == os.path.realpath(target)
