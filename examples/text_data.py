"""Turns a text into batches of bytes, each paired with the byte that follows it."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

IGNORED = -100  # a target that neither the loss nor the perplexity counts
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_BYTES = 100_000  # so that a large file does not spend its run validating


def builtin_text() -> str:
    """The prose of Python's language reference, one paragraph a line."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    prose = (paragraph for paragraph in paragraphs if paragraph.endswith((".", ":")))
    # Topics repeat each other, which would leak training text into the validation set.
    return "\n".join(dict.fromkeys(prose))


def read_text(path: str, encoding: str = "utf-8") -> str:
    """Read a text file, without its byte-order mark and with plain newlines."""
    file = Path(path).expanduser()
    advice = "save it as UTF-8, or name its encoding with --data.encoding (such as cp1252 or utf-16)"
    if file.is_dir():
        raise ValueError(f"{path!r} is a folder; data.path must be one text file")
    if file.exists() and not file.is_file():
        raise ValueError(f"{path!r} is not a regular file, so each rank could not read it in turn")
    try:
        text = file.read_text(encoding=encoding).removeprefix("\ufeff")
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from error
    except LookupError as error:
        raise ValueError(f"data.encoding {encoding!r} is not a known text encoding") from error
    except UnicodeError as error:
        raise ValueError(f"{path!r} is not {encoding} text: {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path!r} holds NUL bytes, so it is not {encoding} text: {advice}")
    if not text.strip():
        raise ValueError(f"{path!r} is empty")
    return text


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Every run of ``context`` bytes, indexed by where it starts."""

    def __init__(self, tokens: Tensor, context: int) -> None:
        self.windows = tokens.unfold(0, context + 1, 1)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, start: int) -> tuple[Tensor, Tensor]:
        window = self.windows[start].long()
        return window[:-1], window[1:]


class RandomStarts(DistributedSampler[int]):
    """Draws ``count`` windows a rank each epoch, so an epoch takes the same time on any text."""

    def __init__(self, windows: Windows, count: int, world_size: int, rank: int) -> None:
        super().__init__(windows, num_replicas=world_size, rank=rank, seed=torch.initial_seed() % 2**32)
        self.choices = len(windows)
        self.num_samples = count

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        starts = torch.randint(self.choices, (self.num_samples, self.num_replicas), generator=generator)
        return iter(starts[:, self.rank].tolist())


def validation_windows(tokens: Tensor, context: int, world_size: int) -> TensorDataset:
    """Cut the text into windows that predict each byte after the first exactly once.

    Lightning evens out the ranks by repeating samples, which the metric would count twice. Padding to a
    multiple of the world size with ignored targets leaves it nothing to repeat.
    """
    inputs, targets = tokens[:-1].long(), tokens[1:].long()
    padding = (0, -len(targets) % (context * world_size))
    return TensorDataset(
        F.pad(inputs, padding).view(-1, context), F.pad(targets, padding, value=IGNORED).view(-1, context)
    )


class TextData(LightningDataModule):
    """Trains on a text, and validates on its end.

    Args:
        path: A text file. By default, the English of Python's language reference.
        encoding: The file's encoding.
        context: Bytes in a sequence.
        batch_size: Sequences in a batch, on each rank.
        batches_per_epoch: Batches between one validation and checkpoint and the next.
    """

    def __init__(
        self,
        path: str | None = None,
        encoding: str = "utf-8",
        context: int = 32,
        batch_size: int = 16,
        batches_per_epoch: int = 250,
    ) -> None:
        super().__init__()
        sizes = {"context": context, "batch_size": batch_size, "batches_per_epoch": batches_per_epoch}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"data.{name} must be at least 1, not {size}")
        self.context = context
        self.batch_size = batch_size
        self.batches_per_epoch = batches_per_epoch

        # Read here and not in setup(), so that a bad file fails before other ranks are launched.
        text = (builtin_text() if path is None else read_text(path, encoding)).encode()
        window = context + 1
        if len(text) < 2 * window:
            raise ValueError(
                f"the text is too short: it has {len(text)} bytes, and a context of {context} needs"
                f" {2 * window}; use a longer text or a smaller --model.context"
            )
        held_out = max(window, min(int(VALIDATION_FRACTION * len(text)), MAX_VALIDATION_BYTES))
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.train_tokens, self.val_tokens = tokens[:-held_out], tokens[-held_out:]
        self.checksum = zlib.crc32(text)

    def state_dict(self) -> dict[str, int]:
        return {"checksum": self.checksum}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        # --ckpt_path restores the model's options but not the data's, so it is easy to switch by accident.
        if state_dict["checksum"] != self.checksum:
            rank_zero_warn("The checkpoint was trained on another text. If that is a slip, pass --data.path.")

    def train_dataloader(self) -> DataLoader[tuple[Tensor, Tensor]]:
        assert self.trainer is not None
        windows = Windows(self.train_tokens, self.context)
        count = self.batch_size * self.batches_per_epoch
        # The stages of a pipeline, and the ranks of a tensor-parallel group, read the same batches.
        share = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        sampler = RandomStarts(windows, count, share["num_replicas"], share["rank"])
        return DataLoader(windows, batch_size=self.batch_size, sampler=sampler)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        assert self.trainer is not None
        windows = validation_windows(self.val_tokens, self.context, self.trainer.world_size)
        return DataLoader(windows, batch_size=self.batch_size)
