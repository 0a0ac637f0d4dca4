"""Write a model's files into a local folder: all or nothing, and without touching unrelated files."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lightning_dp.checkpoint.format import INDEX_FILE, new_save_id
from lightning_dp.checkpoint.storage import Location
from lightning_dp.checkpoint.streaming import LazyTensor, write_safetensors

_MARK = {"exported_by": "lightning_dp"}
_WEIGHT_FILE = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_CONFIG_FILE = re.compile(r"(adapter_|generation_)?config\.json|model\.safetensors\.index\.json")


def has_weights(folder: Path) -> bool:
    return any(_WEIGHT_FILE.fullmatch(file.name) for file in folder.glob("*"))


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
    for file in folder.glob("*"):
        is_other_model = _WEIGHT_FILE.fullmatch(file.name) and not _is_exported(file)
        if is_other_model or (file.name == "config.json" and b'"model_type"' not in file.read_bytes()):
            raise ValueError(f"'{file}' is not from an earlier export. Remove it, or name another folder.")
    return folder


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
    new = sorted((file.name for file in staging.iterdir()), key=lambda name: name.endswith("config.json"))
    names = sorted(
        (file.name for file in folder.iterdir()), key=lambda name: not name.endswith("config.json")
    )
    old = [
        name for name in names if name in new or _WEIGHT_FILE.fullmatch(name) or _CONFIG_FILE.fullmatch(name)
    ]
    moves = [(folder / name, previous / name) for name in old] + [
        (staging / name, folder / name) for name in new
    ]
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
