"""The steps of an export: choose the weights, check them against the model, and write the folder."""

import re
import shutil
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.huggingface import folder as folders
from lightning_dp.checkpoint.huggingface.base import tokenizer_files
from lightning_dp.checkpoint.huggingface.conversion import Weights, to_files
from lightning_dp.checkpoint.huggingface.model import (
    SavedModel,
    main_dtype,
    note,
    some,
    tied_keys,
)


@dataclass(frozen=True)
class ExportOptions:
    """The command's options of the same names."""

    strip_prefix: str
    merge: bool
    dtype: torch.dtype | None
    max_shard_size: int
    base: str | None
    tokenizer: str | None
    adapter: str | None
    adapter_config: str | None


def export_folder(checkpoint: Mapping[str, Any], folder: Path, options: ExportOptions) -> None:
    saved = SavedModel(checkpoint, options.strip_prefix, options.base)
    record, adapter = saved.record, None
    if record.adapters or options.adapter_config:
        from lightning_dp.checkpoint.huggingface.adapters import SavedAdapter, read_adapter_config

        if options.adapter_config:
            read_adapter_config(saved, options.adapter_config)
        adapter = SavedAdapter(saved, options.adapter)
    elif any(".lora_" in key for key in saved.weights):
        raise CheckpointError(
            "The checkpoint has an adapter, but does not record its config. Pass --adapter-config."
        )
    elif options.adapter:
        raise CheckpointError("--adapter was given, but the checkpoint records no adapter.")
    if record.base and Path(record.base).resolve() == folder.resolve() and folders.has_weights(folder):
        raise ValueError(f"'{folder}' holds the base model, which this export would replace. Name another.")
    with folders.replacing_model(folder) as staging:
        _copy_tokenizer(saved, options.tokenizer, folder, staging)
        if adapter is None:
            expected = saved.build().state_dict()
            saved.require_used(saved.weights, expected)
            _write_model(saved, saved.take(expected), staging, options)
        elif options.merge:
            _write_model(saved, adapter.merged(), staging, options)
        else:
            weights = adapter.alone()
            # peft reads no shards.
            folders.write_weights(
                staging / "adapter_model.safetensors", _cast(weights, weights, options.dtype)
            )
            (staging / "adapter_config.json").write_text(adapter.config())
    if saved.others:
        note(f"The export leaves out {some(saved.others)}, which the module has outside this model.")


def _write_model(saved: SavedModel, weights: Weights, folder: Path, options: ExportOptions) -> None:
    if saved.omits_quantised:
        note("The run had quantised the base. The export has the base's own weights, so it differs a little.")
    model = saved.build()
    config = model.config
    if any(weights[key].shape != meta.shape for key, meta in model.state_dict().items()):
        raise CheckpointError(f"The merged weights do not have the shapes of {type(model).__name__}.")
    ties = tied_keys(model)
    intact = [keys for keys in ties if _are_equal(weights, keys)]
    if intact == ties or not _untie(model):
        aliases = {key for keys in intact for key in keys[1:]}
        weights = {key: tensor for key, tensor in weights.items() if key not in aliases}
    dtype = options.dtype or main_dtype(weights)
    in_fp32 = [*(model._keep_in_fp32_modules_strict or ())]
    in_fp32 += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    parameters = [key for key, _ in model.named_parameters(remove_duplicate=False)]
    castable = {key for key in parameters if not any(re.search(pattern, key) for pattern in in_fp32)}
    folders.write_shards(
        folder, to_files(model, _cast(weights, castable, options.dtype)), options.max_shard_size
    )
    for each in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        each.dtype = dtype
    config.architectures = [type(model).__name__]
    config.to_json_file(folder / "config.json")
    if saved.record.generation_config and model.can_generate():
        (folder / "generation_config.json").write_text(saved.record.generation_config)


def _cast(weights: Weights, keys: Container[str], dtype: torch.dtype | None) -> Weights:
    return {
        key: replace(tensor, dtype=dtype)
        if dtype and key in keys and tensor.dtype.is_floating_point
        else tensor
        for key, tensor in weights.items()
    }


def _are_equal(weights: Weights, keys: list[str]) -> bool:
    if all(weights[key] is weights[keys[0]] for key in keys):
        return True
    first = weights[keys[0]].read()
    return all(torch.equal(first, weights[key].read().to(first.dtype)) for key in keys[1:])


def _untie(model: Any) -> bool:
    """Say in the config that the embeddings are not tied, as after an adapter on one of them is merged.

    T5 would then scale its outputs differently. So encoder-decoders keep the setting, which is enough for
    transformers, because it does not tie weights that differ.
    """
    config = model.config
    if config.is_encoder_decoder:
        return False
    for each in (config, config.get_text_config()):
        each.tie_word_embeddings = False
    return True


def _copy_tokenizer(saved: SavedModel, name: str | None, folder: Path, staging: Path) -> None:
    record = saved.record
    files = tokenizer_files(name, download=True) if name else tokenizer_files(record.base, record.revision)
    if name is not None:
        if not files:
            raise FileNotFoundError(f"'{name}' has no tokenizer.")
    elif tokenizer_files(str(folder)):
        return note("The folder keeps the tokenizer that it had. Pass --tokenizer to replace it.")
    elif not files:
        return note("The export has no tokenizer. Pass --tokenizer to add one.")
    elif saved.resized_keys():
        return note("The vocabulary was resized, so the base's tokenizer is left out. Pass --tokenizer.")
    for file in files:
        shutil.copyfile(file, staging / file.name)
