"""Where a strategy's checkpoints go: a file, a folder or a `CheckpointIO`, now or in the background."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from lightning_dp._compat.lightning import CheckpointIO, ModelCheckpoint, TorchCheckpointIO, Trainer
from lightning_dp._compat.patches import override_on
from lightning_dp.checkpoint.boxes import is_sharded
from lightning_dp.checkpoint.collective import Background, on_rank_zero, together
from lightning_dp.checkpoint.folder_writer import FolderWriter
from lightning_dp.checkpoint.format import PRIVATE_KEY, require_readable
from lightning_dp.checkpoint.gathering import gather
from lightning_dp.checkpoint.names import name_optimizers
from lightning_dp.checkpoint.opening import open_on_all_ranks, require_same_checkpoint
from lightning_dp.checkpoint.storage import Location, write_file
from lightning_dp.comm.control import ControlPlane
from lightning_dp.comm.messages import leaves


def is_custom(io: CheckpointIO) -> bool:
    return type(io) is not TorchCheckpointIO


class CheckpointStore:
    """Methods that take a `control` are for all ranks to call, after a meeting."""

    def __init__(self) -> None:
        self._background: Background | None = None
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """Gathered tensors, which a background save need not copy again."""

    def open_background(self, timeout: timedelta | None) -> None:
        self._background = self._background or Background(timeout)

    @property
    def has_background(self) -> bool:
        return self._background is not None

    def wait(self) -> None:
        """For this rank's jobs. Rank 0 alone links and removes, so meet afterwards to see the result."""
        if self._background is not None:
            self._background.wait()

    def close(self) -> None:
        background, self._background = self._background, None
        if background is not None:
            background.close()

    def gather(self, tree: Any, control: ControlPlane) -> Any:
        whole = gather(tree, control)
        if control.rank == 0:
            self._copies.update({id(leaf): leaf for _, leaf in leaves(whole) if isinstance(leaf, Tensor)})
        return whole

    def save_file(
        self,
        checkpoint: dict[str, Any],
        url: str,
        io: CheckpointIO,
        options: Any,
        control: ControlPlane,
        now: bool,
    ) -> None:
        doing = f"saving '{url}'"

        def write(state: Any, control: ControlPlane) -> None:
            if is_custom(io):
                on_rank_zero(control, doing, lambda: io.save_checkpoint(state, url, storage_options=options))
            else:
                on_rank_zero(control, doing, lambda: write_file(state, url))

        if now or self._background is None:
            write(checkpoint, control)
        else:
            snapshot = on_rank_zero(control, doing, lambda: copy.deepcopy(checkpoint, dict(self._copies)))
            self._background.submit(partial(write, snapshot, self._background.control))

    def save_folder(
        self, checkpoint: dict[str, Any], extras: dict[str, Any], url: str, control: ControlPlane, now: bool
    ) -> None:
        small = name_optimizers(checkpoint)
        # A hook may have moved shards to a key of its own, as `WeightAveraging` does.
        keys = [
            key
            for key, value in small.items()
            if key == "state_dict" or key not in checkpoint or any(is_sharded(x) for _, x in leaves(value))
        ]
        large = {**{key: small.pop(key) for key in keys}, PRIVATE_KEY: extras}
        background = None if now else self._background
        writer = FolderWriter(large, small, url, control, snapshot=background is not None)
        if background is None:
            writer.write(control)
        else:
            background.submit(partial(writer.write, background.control))

    def load(self, url: str, io: CheckpointIO, weights_only: bool | None, control: ControlPlane) -> Any:
        doing = f"opening '{url}'"
        needs_the_plugin = together(control, doing, lambda: _needs_the_plugin(url, io))
        if control.first_rank(needs_the_plugin) is None:  # all ranks must take one path
            return open_on_all_ranks(url, weights_only, control)

        def read() -> Any:
            checkpoint = io.load_checkpoint(url, weights_only=weights_only)
            require_readable(checkpoint, url)
            return checkpoint

        checkpoint = together(control, doing, read)
        require_same_checkpoint(checkpoint, url, control)
        return checkpoint

    def after_saves(self, job: Callable[[], object]) -> None:
        if self._background is None:
            job()
        else:
            self._background.submit(job)

    def keep_callbacks_in_order(self, trainer: Trainer, undo: ExitStack) -> None:
        """`ModelCheckpoint` looks at files as if every save were complete."""

        def file_exists(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
            self.wait()
            return original(*args, **kwargs)

        def save_last(callback: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with ExitStack() as local:  # choosing the link's name need not wait for its target
                override_on(callback, "file_exists", partial(type(callback).file_exists, callback), local)
                original(*args, **kwargs)

        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                override_on(callback, "file_exists", partial(file_exists, callback.file_exists), undo)
                last = partial(save_last, callback, callback._save_last_checkpoint)
                override_on(callback, "_save_last_checkpoint", last, undo)

    def __reduce__(self) -> Any:
        """The thread stays behind."""
        return CheckpointStore, ()


def _needs_the_plugin(url: str, io: CheckpointIO) -> bool:
    try:
        return url.startswith(("http://", "https://")) or (is_custom(io) and not Location.of(url).is_folder)
    except (ValueError, ImportError):  # a scheme that only the custom `CheckpointIO` knows
        return True
