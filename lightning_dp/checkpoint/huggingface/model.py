"""Choose the model to export, rebuild it on the meta device, and match the saved weights to it."""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from lightning_dp.checkpoint.format import PRIVATE_KEY, CheckpointError
from lightning_dp.checkpoint.huggingface import record as records
from lightning_dp.checkpoint.huggingface.base import base_weights, local_folder
from lightning_dp.checkpoint.huggingface.conversion import Weights, from_files
from lightning_dp.checkpoint.huggingface.quantised import dequantised, lazy_weights
from lightning_dp.checkpoint.huggingface.record import ModelRecord
from lightning_dp.checkpoint.names import is_same_sample, plain_name
from lightning_dp.checkpoint.opening import select_weights
from lightning_dp.checkpoint.streaming import LazyTensor

PEFT_PREFIX = "base_model.model."
WAY_OUT = "Load the checkpoint into your module, and call `save_pretrained` there."
_PEFT_WRAPPERS = ("base_layer", "original_module", "token_adapter")


def base_key(key: str) -> str:
    """The key without the parts that peft inserts above a weight of the base model."""
    if ".lora_" in key:  # the adapters of one module's parameters are nested, and differ only in these parts
        return key
    return ".".join(part for part in key.split(".") if part not in _PEFT_WRAPPERS)


def note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def some(keys: Collection[str]) -> str:
    return f"'{next(iter(keys))}'" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")


class SavedModel:
    """One transformers model in a checkpoint, with the base model for the weights that it leaves out."""

    def __init__(self, checkpoint: Mapping[str, Any], name: str, base: str | None) -> None:
        private, name = checkpoint.get(PRIVATE_KEY, {}), name.removesuffix(".")
        state_dict = select_weights(checkpoint, "")
        omitted = {plain_name(key): sample for key, sample in private.get("omitted", {}).items()}
        recorded = json.loads(private.get(records.KEY, "{}"))
        entry = recorded[_choose(recorded, name)] if recorded else None
        if isinstance(entry, dict):
            self.record = ModelRecord(**entry)
        elif base is None:
            why = (
                f"could not record the model's config: {entry}" if entry else "records no transformers model"
            )
            raise CheckpointError(
                f"The checkpoint {why}. Pass --base with the name or folder of the pretrained model."
            )
        else:
            self.record = _infer_record([*state_dict, *omitted], name, base)
        if base is not None:
            self.record.base, self.record.revision = base, None
        prefix = self.record.prefix
        self.others = [key for key in state_dict if not key.startswith(prefix)]
        """The keys of the module's weights outside this model."""
        self._omitted = _under(prefix, omitted)
        own = lazy_weights(_under(prefix, state_dict))
        self.dtype = getattr(torch, self.record.dtype) if self.record.dtype else main_dtype(own)
        self.weights = dequantised(own, self.dtype, self.build())
        """What the checkpoint has, by `base_key`."""
        self.quantised = set(map(base_key, self.record.quantised))
        self._from_base: dict[LazyTensor, LazyTensor] = {}  # so that a tied weight stays one object

    def build(self) -> Any:
        """A new model on the meta device, without adapters and not quantised."""
        cls = getattr(transformers, self.record.architecture, None)
        if cls is None or self.record.architecture.endswith("PreTrainedModel"):
            raise CheckpointError(
                f"{self.record.architecture} is not a model of transformers {transformers.__version__} and "
                f"cannot be rebuilt. {WAY_OUT}"
            )
        return _on_meta(cls, parse_config(cls, self.record.config))

    def take(self, expected: Mapping[str, Tensor]) -> Weights:
        """The weights for these entries of a model's state dict, each of which must be there and fit."""
        found = {key: self._find(base_key(key)) for key in expected}
        if missing := [key for key, tensor in found.items() if tensor is None]:
            raise CheckpointError(f"The checkpoint lacks {some(missing)} of {self.record.architecture}.")
        weights = {key: tensor for key, tensor in found.items() if tensor is not None}
        for key, tensor in weights.items():
            if tensor.shape != expected[key].shape:
                where = "the checkpoint" if base_key(key) in self.weights else f"'{self.record.base}'"
                raise CheckpointError(
                    f"'{key}' has shape {list(tensor.shape)} in {where}, but the config gives it "
                    f"{list(expected[key].shape)}. If you resized it, the checkpoint must hold it and the "
                    "config must have the new size."
                )
        return weights

    def require_used(self, keys: Collection[str], expected: Collection[str]) -> None:
        known = set(map(base_key, expected))
        if unused := [key for key in keys if base_key(key) not in known]:
            raise CheckpointError(
                f"The checkpoint has {some(unused)}, which {self.record.architecture} has no place for, so "
                f"the export would be another model. {WAY_OUT}"
            )

    def resized_keys(self) -> set[str]:
        """The keys whose shapes follow from a vocabulary size other than the base model's."""
        folder, model = local_folder(self.record.base, self.record.revision), self.build()
        if folder is None or not (folder / "config.json").exists():
            return set()
        text = model.config.get_text_config()
        size = getattr(type(model.config).from_pretrained(folder).get_text_config(), "vocab_size", None)
        if size == getattr(text, "vocab_size", None):
            return set()
        text.vocab_size = size
        before = _on_meta(type(model), model.config).state_dict()
        return {key for key, meta in model.state_dict().items() if meta.shape != before[key].shape}

    def assume_frozen(self, keys: Iterable[str]) -> None:
        """Take these from the base if they are absent, as after an `on_save_checkpoint` that drops them."""
        known = {*self.weights, *self._omitted, *map(base_key, self.record.trained or ())}
        self._omitted |= {key: None for key in keys if key not in known}

    @property
    def omits_quantised(self) -> bool:
        return not self.quantised.isdisjoint(self._omitted)

    @property
    def needs_base(self) -> bool:
        return bool(self._omitted)

    @cached_property
    def base(self) -> Weights:
        """The base model's weights, under every key that the model has for them."""
        if self.record.base is None:
            return {}
        model = self.build()
        weights = from_files(
            model, dequantised(base_weights(self.record.base, self.record.revision), self.dtype, model)
        )
        for keys in tied_keys(model):
            if stored := next((weights[key] for key in keys if key in weights), None):
                weights = dict.fromkeys(keys, stored) | weights
        return weights

    def _find(self, key: str) -> LazyTensor | None:
        if key in self.weights or key not in self._omitted:
            return self.weights.get(key)
        if (frozen := self.base.get(key)) is None:
            raise CheckpointError(
                f"The checkpoint leaves out the frozen '{key}', and no base model was found that has it "
                f"(the base is {self.record.base!r}). Pass --base with the name or folder of one that is not "
                "quantised. If it has no such weight, save the checkpoint with `save_trainable_only=False`."
            )
        dtype = self.dtype if frozen.dtype.is_floating_point else frozen.dtype
        sample = None if key in self.quantised else self._omitted[key]

        def read() -> Tensor:
            values = frozen.read()
            if sample is not None and not is_same_sample(sample, float(values[(0,) * values.ndim])):
                raise CheckpointError(
                    f"The frozen '{key}' had other values in training than in '{self.record.base}'. Pass "
                    "--base with the model that the run started from."
                )
            return values

        return self._from_base.setdefault(frozen, LazyTensor(frozen.shape, dtype, read))


def parse_config(cls: Any, text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # only a file's reader decodes infinite values
        (path := Path(folder, "config.json")).write_text(text)
        config = cls.config_class.from_json_file(path)
    vars(config).pop("quantization_config", None)
    return config


def tied_keys(model: Any) -> list[list[str]]:
    """Each group of keys that share a parameter. The first is the one that files hold."""
    groups: dict[int, list[str]] = {}
    for key, param in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(param), []).append(key)
    aliases = model.all_tied_weights_keys
    return [sorted(keys, key=aliases.__contains__) for keys in groups.values() if len(keys) > 1]


def main_dtype(weights: Weights) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in weights.values():
        if tensor.dtype.is_floating_point:
            sizes[tensor.dtype] += tensor.shape.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _on_meta(cls: Any, config: Any) -> Any:
    with torch.device("meta"):
        return cls(config)


def _under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {base_key(key.removeprefix(prefix)): v for key, v in entries.items() if key.startswith(prefix)}


def _choose(names: Collection[str], wanted: str) -> str:
    if wanted in names and (wanted or len(names) == 1):
        return wanted
    inside = [name for name in names if not wanted or name.startswith(f"{wanted}.")]
    if len(inside) == 1:
        return inside[0]
    problem = "several models" if inside else f"no model at '{wanted}'"
    raise CheckpointError(
        f"The checkpoint has {problem}. Pass --strip-prefix with one of: {', '.join(names)}."
    )


def _infer_record(keys: list[str], name: str, base: str) -> ModelRecord:
    """Find where the base model's keys are in a checkpoint that has no record."""
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    saved = set(map(base_key, keys))
    classes = list(_candidate_classes(config))
    for cls in classes:
        own = list(_on_meta(cls, parse_config(cls, config.to_json_string())).state_dict())
        starts = (key.removesuffix(own[0]) for key in saved if f".{key}".endswith(f".{own[0]}"))
        if prefixes := {start for start in starts if all(start + key in saved for key in own)}:
            break
    else:  # it may hold only an adapter
        prefixes = {key.partition(PEFT_PREFIX)[0] + PEFT_PREFIX for key in saved if PEFT_PREFIX in key}
        if not (prefixes and classes):
            raise CheckpointError(
                f"No part of the checkpoint has the weights of '{base}'. Is it the right --base?"
            )
        cls = classes[0]
    places = {start.removesuffix(PEFT_PREFIX).removesuffix("."): start for start in sorted(prefixes)}
    record = ModelRecord(places[_choose(places, name)], cls.__name__, config.to_json_string())
    with suppress(OSError):
        record.generation_config = transformers.GenerationConfig.from_pretrained(base).to_json_string()
    note(f"'{record.prefix}' is exported as {cls.__name__}, with the config of '{base}'.")
    return record


def _candidate_classes(config: Any) -> Iterator[Any]:
    yield from filter(None, (getattr(transformers, name, None) for name in config.architectures or ()))
    for mapping in (  # the run may have put another head on the base, or none
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
        transformers.MODEL_MAPPING,
    ):
        if isinstance(cls := mapping.get(type(config), None), type):
            yield cls
