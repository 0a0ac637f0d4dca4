"""Make sure that a run finds a complete checkpoint to resume from, on any file system and after any kill."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from lightning_dp._compat.lightning import ModelCheckpoint, Trainer, TrainerFn, checkpoint_connector
from lightning_dp._compat.patches import override_on, patch
from lightning_dp.checkpoint.storage import Location
from lightning_dp.loop import hooks
from lightning_dp.loop.stopping import requeue_signal


def find_complete_checkpoints(trainer: Trainer, undo: ExitStack) -> None:
    """Choose the checkpoint for `ckpt_path="last"`, `"hpc"` and a requeued job.

    Lightning drops the scheme from a URL that it lists, takes an unfinished folder for a checkpoint, and asks
    for a folder's time, which an object store does not have. A listing that fails here raises, since a run
    that found nothing would start afresh and overwrite the checkpoint.
    """
    connector = trainer._checkpoint_connector
    hooks.wrap(connector, "_parse_ckpt_path", "paths", partial(_choose, trainer), undo)


def _choose(trainer: Trainer, choose: Callable[..., Any], call: TrainerFn, given: Any, **kwargs: Any) -> Any:
    with ExitStack() as meanwhile:
        storage = SimpleNamespace(exists=_is_candidate, modified=_saved_at)
        patch(checkpoint_connector, "get_filesystem", lambda _: storage, meanwhile)
        path = property(lambda connector: _latest_hpc_checkpoint(connector.trainer))
        patch(type(trainer._checkpoint_connector), "_hpc_resume_path", path, meanwhile)
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint):
                hooks.wrap(saver, "_find_last_checkpoints", "paths", partial(_find_last, saver), meanwhile)
        chosen = choose(call, given, **kwargs)
    # Lightning looks for the checkpoint of a requeued job only if `fit` has no `ckpt_path`.
    if call != TrainerFn.FITTING or requeue_signal(trainer) is None:
        return chosen
    is_resumed = given == "last" or int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if is_resumed and (saved := _latest_hpc_checkpoint(trainer)):
        return max(filter(None, (saved, chosen)), key=_saved_at)
    return chosen


def _find_last(saver: Any, find: Callable[[Trainer], set[str]], trainer: Trainer) -> set[str]:
    folder = str(saver._ModelCheckpoint__resolve_ckpt_dir(trainer))
    if (location := Location.of(folder)).is_local and "://" not in folder:
        return find(trainer)
    with ExitStack() as meanwhile:
        listing = SimpleNamespace(exists=lambda _: True, ls=lambda *_, **__: location.names())
        override_on(saver, "_fs", listing, meanwhile)
        return {os.path.join(folder, name) for name in find(trainer)}


def _latest_hpc_checkpoint(trainer: Trainer) -> str | None:
    folder = str(trainer.default_root_dir)
    found = filter(None, map(re.compile(r"hpc_ckpt_(\d+)\.ckpt").fullmatch, Location.of(folder).names()))
    paths = (os.path.join(folder, match[0]) for match in sorted(found, key=lambda match: -int(match[1])))
    return next(filter(_is_candidate, paths), None)


def _is_candidate(path: Any) -> bool:
    """A local folder gets its name only when complete, so one without an index must raise as damaged."""
    location = Location.of(str(path))
    return location.committed_file() is not None or (location.is_local and location.is_folder)


def _saved_at(path: Any) -> float:
    location = Location.of(str(path))
    try:
        return (location.committed_file() or location).modified
    except (FileNotFoundError, NotImplementedError):
        return float("inf")  # counts as newest, so it gets opened; among equals the first wins


def keep_last_link_valid(
    trainer: Trainer, after_saves: Callable[[Callable[[], object]], None], undo: ExitStack
) -> None:
    """Keep the link of `ModelCheckpoint(save_last="link")` on a complete checkpoint at every moment.

    Lightning removes the older checkpoint, then the link, and then makes the new link. After a kill in
    between, `ckpt_path="last"` would find nothing, and training would start afresh.
    """
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint) and saver.save_last == "link":
            hooks.wrap(saver, "_remove_checkpoint", "paths", partial(_move_links_and_remove, saver), undo)
            hooks.replace(saver, "_link_checkpoint", "paths", partial(_link, after_saves), undo)


def _link(
    after_saves: Callable[[Callable[[], object]], None], trainer: Trainer, filepath: str, linkpath: str
) -> None:
    target, place = Location.of(filepath), Location.of(linkpath)
    if trainer.is_global_zero and target != place:
        after_saves(partial(place.link_to, target))
    trainer.strategy.barrier()


def _move_links_and_remove(
    saver: ModelCheckpoint, remove: Callable[[Trainer, str], None], trainer: Trainer, filepath: str
) -> None:
    lasts = saver._find_last_checkpoints(trainer) if trainer.is_global_zero else ()
    links = sorted(path for path in lasts if _links_to(path, filepath))
    for link in trainer.strategy.broadcast(links):
        saver._link_checkpoint(trainer, saver._last_checkpoint_saved, link)
        # A run's first checkpoint does not name the link, so a resume from it would add `last-v1.ckpt`.
        saver.last_model_path = saver.last_model_path or link
    remove(trainer, filepath)


def _links_to(link: str, target: str) -> bool:
    return os.path.islink(link) and os.path.realpath(link) == os.path.realpath(target)
