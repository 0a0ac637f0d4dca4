"""Take a peft adapter out of a checkpoint, or merge it into the base weights a layer at a time.

peft itself chooses the adapter's keys and does the merging, on a model that is rebuilt on the meta device.
"""

import copy
import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.huggingface.base import local_folder
from lightning_dp.checkpoint.huggingface.conversion import Weights
from lightning_dp.checkpoint.huggingface.folder import has_weights
from lightning_dp.checkpoint.huggingface.model import PEFT_PREFIX, WAY_OUT, SavedModel, base_key, note, some
from lightning_dp.checkpoint.streaming import LazyTensor, derive

_METHODS = ("LORA", "IA3", "LOHA", "LOKR")
# LoRA's other initialisations change the base weights. peft repeats the last two exactly when it loads.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_REPEATABLE = (*_KEEP_THE_BASE, "pissa", "olora")


def read_adapter_config(saved: SavedModel, folder: str) -> None:
    """Complete the record of a checkpoint that has none, with the config that peft saved in `folder`."""
    parts = {part for key in saved.weights for part in key.split(".")}
    if "default" not in parts:
        raise CheckpointError("--adapter-config needs a checkpoint with an adapter that is named 'default'.")
    config = PeftConfig.from_pretrained(folder.removesuffix("adapter_config.json") or ".")
    saved.record.adapters["default"] = json.loads(json.dumps(config.to_dict(), default=sorted))


class SavedAdapter:
    """One adapter of a saved model."""

    def __init__(self, saved: SavedModel, name: str | None) -> None:
        adapters = saved.record.adapters
        if name is None and len(adapters) == 1:
            (name,) = adapters
        if name is None or name not in adapters:
            raise CheckpointError(f"Pass --adapter with one of the model's adapters: {', '.join(adapters)}.")
        if saved.record.is_merged:
            raise CheckpointError("It was saved while an adapter was merged. Call `unmerge_adapter()` first.")
        self._saved, self._name, self._settings = saved, name, adapters[name]
        self._initialisation = self._settings.get("init_lora_weights", True)
        config: Any = PeftConfig.from_peft_type(**copy.deepcopy(self._settings))
        if (method := self._settings["peft_type"]) not in _METHODS:
            raise CheckpointError(f"{method} cannot be exported, only {', '.join(_METHODS)}. {WAY_OUT}")
        config.base_model_name_or_path = None
        if isinstance(self._initialisation, str):  # these compute with the base weights
            config.init_lora_weights = True
        plain = saved.build()
        self._base_keys = set(plain.state_dict())
        saved.assume_frozen(self._base_keys)
        with torch.device("meta"):
            self._peft_model = get_peft_model(plain, config, name)
        self._model = plain  # peft has changed it in place
        self._expected = plain.state_dict()

    def _require_used(self, keys: Iterable[str]) -> None:
        others = self._saved.record.adapters.keys() - {self._name}
        self._saved.require_used([key for key in keys if others.isdisjoint(key.split("."))], self._expected)

    def config(self) -> str:
        """The text of `adapter_config.json`."""
        record, cls = self._saved.record, type(self._model)
        settings = self._settings | {"inference_mode": True, "base_model_name_or_path": record.base}
        if settings.get("task_type") is None:  # `AutoPeftModel` then needs the class
            settings["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        return json.dumps(settings, indent=2, sort_keys=True)

    def alone(self) -> Weights:
        """The adapter's weights under peft's keys, with those base weights that the run has changed."""
        if self._initialisation not in _REPEATABLE:
            raise CheckpointError(
                f"`init_lora_weights={self._initialisation!r}` has changed the base weights, so the adapter "
                "does not fit the pretrained model. Pass --merge."
            )
        # The frozen weights may be quantised in any way, since they stay behind.
        trained, keys = self._saved.record.trained, self._saved.weights
        self._require_used(
            keys if trained is None else [*trained, *(k for k in keys if self._name in k.split("."))]
        )
        own = {key: meta for key, meta in self._expected.items() if base_key(key) not in self._base_keys}
        values = {PEFT_PREFIX + key: tensor.read() for key, tensor in self._saved.take(own).items()}
        selected = get_peft_model_state_dict(
            self._peft_model, values, self._name, save_embedding_layers=False
        )
        changed = self._saved.take({key: self._expected[key] for key in self._changed_base_keys()})
        if changed:
            note(f"The adapter's file includes {some(changed)} of the base model, which the run changed.")
        weights = {key: LazyTensor.of(value) for key, value in selected.items()}
        return weights | {PEFT_PREFIX + key: tensor for key, tensor in changed.items()}

    def merged(self) -> Weights:
        """The weights of a model without adapters that computes the same."""
        saved = self._saved
        for layer in self._model.modules():
            for variant in vars(layer).get("lora_variant", {}).values():
                if not (name := type(variant).__name__).startswith("Dora"):
                    raise CheckpointError(f"{name} cannot be merged. Export the adapter without --merge.")
        if saved.needs_base and self._initialisation not in _KEEP_THE_BASE:
            raise CheckpointError(
                f"`init_lora_weights={self._initialisation!r}` has changed the base weights, which the "
                "checkpoint leaves out. Save it with `save_trainable_only=False`."
            )
        self._require_used(saved.weights)
        weights: Weights = {}
        for path, layer in _adapted_layers(self._model, ""):
            weights |= self._merge_lazily(path, layer)
        rest = {key: meta for key, meta in self._expected.items() if key in self._base_keys}
        return weights | saved.take(rest)

    def _merge_lazily(self, path: str, layer: Any) -> Weights:
        if isinstance(layer, ModulesToSaveWrapper):
            start = f"{path}modules_to_save.{self._name}."
            trained = self._saved.take(layer.modules_to_save[self._name].state_dict(prefix=start))
            return {path + key.removeprefix(start): tensor for key, tensor in trained.items()}
        inputs = self._saved.take(layer.state_dict(prefix=path))
        like = {
            base_key(key): tensor.meta() for key, tensor in inputs.items() if base_key(key) in self._base_keys
        }
        return derive(partial(_merge, path, layer, inputs), like)

    def _changed_base_keys(self) -> list[str]:
        """The keys of the base model's weights that loading the base would not give as they were saved."""
        saved, record, model = self._saved, self._saved.record, self._model
        copied = [
            path for path, layer in _adapted_layers(model, "") if isinstance(layer, ModulesToSaveWrapper)
        ]
        names = {key: base_key(key) for key in self._expected if not key.startswith(tuple(copied))}
        names = {key: name for key, name in names.items() if name in self._base_keys}
        if record.trained is None and saved.base:
            return [
                key for key, name in names.items() if _differ(saved.weights.get(name), saved.base.get(name))
            ]
        changed = saved.resized_keys()
        # A frozen batch norm still updates its statistics.
        changed.update(name for name in names.values() if name.endswith((".running_mean", ".running_var")))
        if not (folder := local_folder(record.base, record.revision)) or not has_weights(folder):
            note("The base model's weights were not found. The adapter needs the very base that it had.")
        elif saved.base:
            changed.update(set(names.values()) - saved.base.keys())  # a new head, say, has random values
        changed.update(map(base_key, record.trained or ()))
        tensors = model.state_dict(keep_vars=True)
        tied = {id(tensors[key]) for key, name in names.items() if name in changed}
        return [key for key in names if id(tensors[key]) in tied]


def _differ(saved: LazyTensor | None, base: LazyTensor | None) -> bool:
    if saved is None or base is None:
        return saved is not None
    return not saved.is_dequantised and not torch.equal(saved.read(), base.read().to(saved.dtype))


def _adapted_layers(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that peft has put into the model, each with the prefix of its keys."""
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield path, module
        return
    for name, child in module._modules.items():  # `named_children` would skip a module's second name
        if child is not None:
            yield from _adapted_layers(child, f"{path}{name}.")


@torch.no_grad()
def _merge(path: str, template: Any, inputs: Weights) -> dict[str, Tensor]:
    """Merge in at least fp32, so that the result is rounded only once, when it is written."""
    layer = copy.deepcopy(template)
    values = {key.removeprefix(path): _widened(tensor) for key, tensor in inputs.items()}
    layer.load_state_dict(values, assign=True)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        result = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        layer.merge()
        result = layer.get_base_layer()
    merged = result.state_dict(prefix=path)
    layer.to_empty(device="meta")  # frees the values now, even if the layer is part of a reference cycle
    return merged


def _widened(tensor: LazyTensor) -> Tensor:
    values = tensor.read()
    return (
        values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_floating_point() else values
    )
