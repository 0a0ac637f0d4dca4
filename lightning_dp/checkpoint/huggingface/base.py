"""Find the files of the pretrained model that a run started from, and read its weights lazily."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from lightning_dp.checkpoint.streaming import SAFETENSORS_DTYPES, LazyTensor

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "tekken.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}


def local_folder(name: str | None, revision: str | None = None) -> Path | None:
    """The model's folder or its snapshot in the Hub's cache, if this machine has either."""
    if name is None or Path(name).is_dir():
        return Path(name) if name else None
    with suppress(OSError, ValueError):
        if config := cached_file(name, "config.json", revision=revision, local_files_only=True):
            return Path(config).parent
    return None


def tokenizer_files(name: str | None, revision: str | None = None, download: bool = False) -> list[Path]:
    folder = local_folder(name, revision)
    files = [folder / file for file in TOKENIZER_FILES if (folder / file).is_file()] if folder else []
    if name and download and not files and not Path(name).is_dir():
        return tokenizer_files(snapshot_download(name, allow_patterns=list(TOKENIZER_FILES)))
    return files


def base_weights(name: str, revision: str | None) -> dict[str, LazyTensor]:
    """The weights under the keys of their files, or nothing if none can be read. It downloads if it must."""

    def find(file: str, local_files_only: bool) -> str | None:
        with suppress(OSError, ValueError):
            return cached_file(name, file, revision=revision, local_files_only=local_files_only)
        return None

    if (config := find("config.json", True) or find("config.json", False)) is None:
        return {}
    quantisation = json.loads(Path(config).read_text()).get("quantization_config")
    if quantisation and quantisation.get("quant_method") != "bitsandbytes":
        return {}
    for is_local in (True, False):
        for file in _WEIGHT_FILES:
            if path := find(file, is_local):
                return _open(path)
            if index := find(f"{file}.index.json", is_local):
                shards = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
                paths = [find(shard, True) or cached_file(name, shard, revision=revision) for shard in shards]
                return {key: tensor for path in paths for key, tensor in _open(str(path)).items()}
    return {}


def _open(path: str) -> dict[str, LazyTensor]:
    if not path.endswith(".safetensors"):
        return {k: LazyTensor.of(v) for k, v in torch.load(path, "cpu", weights_only=True, mmap=True).items()}
    with safe_open(path, "pt") as file:
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {
            key: LazyTensor(
                torch.Size(part.get_shape()), _DTYPES[part.get_dtype()], partial(_read, path, key)
            )
            for key, part in parts.items()
        }


def _read(path: str, key: str) -> Tensor:
    with safe_open(path, "pt") as file:  # opened each time, or every page that was read would stay mapped
        return file.get_tensor(key).clone()
