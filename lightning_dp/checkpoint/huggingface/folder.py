"""Write a model's files into a local folder: all or nothing, and without touching unrelated files."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lightning_dp.checkpoint.format import INDEX_FILE, new_save_id
from lightning_dp.checkpoint.huggingface.base import tokenizer_files
from lightning_dp.checkpoint.storage import Location
from lightning_dp.checkpoint.streaming import LazyTensor, write_safetensors

_MARK = {"exported_by": "lightning_dp"}
_WEIGHT_FILE = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_CONFIG_FILE = re.compile(r"(adapter_|generation_)?config\.json|model\.safetensors\.index\.json")


def has_weights(folder: Path) -> bool:
    return bool(_matching(folder, _WEIGHT_FILE))


def require_writable(url: str) -> Path:
    """Return the folder's path, unless an export there would destroy what no export has written."""
    location = Location.of(url)
    if not location.is_local:
        raise ValueError(
            f"`from_pretrained` reads only local folders. Export to one, and copy it to '{url}'."
        )
    folder = Path(location.path)
    if location.is_file or (folder / INDEX_FILE).exists():
        raise ValueError(f"'{url}' is a file or a checkpoint. Name a folder for the model.")
    weights, configs = _matching(folder, _WEIGHT_FILE), _matching(folder, _CONFIG_FILE)
    if foreign := [file for file in weights if not _is_exported(file)] if weights else configs:
        raise ValueError(f"'{foreign[0]}' is not from an earlier export. Remove it, or name another folder.")
    return folder


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return sorted(file for file in folder.glob("*") if pattern.fullmatch(file.name))


def _is_exported(file: Path) -> bool:
    with suppress(SafetensorError, OSError), safe_open(file, "pt") as opened:
        return _MARK.items() <= (opened.metadata() or {}).items()
    return False


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files take the place of the model in `folder` once all are written."""
    save_id, existed = new_save_id(), folder.is_dir()
    # An existing folder may be a mount point, so stage inside it.
    staging = Path(Location.of(str(folder / "model" if existed else folder)).staging(save_id).path)
    staging.mkdir(parents=True)
    try:
        yield staging
        if existed:
            _exchange(staging, folder, folder / f".previous-{save_id}")
        else:
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _exchange(staging: Path, folder: Path, previous: Path) -> None:
    """Configs leave first and arrive last, so that even after a kill no mixture of two models loads."""
    old = [*_matching(folder, _CONFIG_FILE), *_matching(folder, _WEIGHT_FILE)]
    if tokenizer_files(str(staging)):
        old += tokenizer_files(str(folder))
    new = sorted(staging.iterdir(), key=lambda file: file.name in ("config.json", "adapter_config.json"))
    moves = [(file, previous / file.name) for file in old] + [(file, folder / file.name) for file in new]
    previous.mkdir()
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        previous.rmdir()
        raise
    shutil.rmtree(previous)


def write_weights(path: Path, weights: Mapping[str, LazyTensor]) -> None:
    with Location.of(str(path)).writing() as file:
        write_safetensors(file, weights, _MARK)


def write_shards(folder: Path, weights: Mapping[str, LazyTensor], max_bytes: int) -> None:
    """Like `save_pretrained`, it writes an index only if there are several shards."""
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for key, tensor in weights.items():
        if shards[-1] and size + tensor.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        write_weights(folder / "model.safetensors", weights)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_weights(folder / name, shard)
        weight_map |= dict.fromkeys(shard, name)
    index = {"metadata": {"total_size": sum(t.nbytes for t in weights.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
