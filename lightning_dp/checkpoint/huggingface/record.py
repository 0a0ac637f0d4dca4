"""Record in a checkpoint, as plain data, where a module's Hugging Face models are and how to rebuild them."""

import json
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from lightning_dp.checkpoint.names import plain_name
from lightning_dp.comm.messages import dtype_name
from lightning_dp.engine.quantised.weights import quantised_weights

KEY = "huggingface"
"""Under the private key: a JSON object that maps each model's name in the module to a `ModelRecord`."""


@dataclass
class ModelRecord:
    """What an export needs to know of one transformers model, besides its weights."""

    prefix: str
    """What precedes the transformers model's own keys in the state dict."""
    architecture: str
    config: str
    generation_config: str | None = None
    base: str | None = None
    """The name or folder that `from_pretrained` was given."""
    revision: str | None = None
    dtype: str | None = None
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each peft adapter's config."""
    is_merged: bool = False
    trained: list[str] | None = None
    """If there are adapters, the keys of the parameters that were trained."""
    quantised: list[str] = field(default_factory=list)
    """The keys of the quantised weights."""


def describe_models(root: nn.Module, trained: Collection[str]) -> dict[str, str]:
    """The entry for the private key, or nothing if `root` has no transformers model."""
    if "transformers.modeling_utils" not in sys.modules:
        return {}
    records: dict[str, Any] = {}
    for name, prefix, model, wrapper in _find_models(root):
        try:
            record = _describe(prefix, model, wrapper, trained)
            records[name] = json.loads(json.dumps(asdict(record), default=sorted))  # peft's configs hold sets
        except Exception as error:  # A config that JSON cannot hold must not cost the run its checkpoint.
            records[name] = repr(error)
    return {KEY: json.dumps(records)} if records else {}


def _find_models(root: nn.Module) -> Iterator[tuple[str, str, Any, Any]]:
    """Each outermost transformers model, with its names and the `PeftModel` around it, or else itself."""
    pretrained = sys.modules["transformers.modeling_utils"].PreTrainedModel
    peft_model = getattr(sys.modules.get("peft"), "PeftModel", ())
    inside: set[nn.Module] = set()
    wrappers: dict[nn.Module, tuple[str, nn.Module]] = {}
    for path, module in root.named_modules():
        name = plain_name(path)
        if isinstance(module, peft_model):
            wrappers.update(dict.fromkeys(module.modules(), (name, module)))
        elif isinstance(module, pretrained) and module not in inside:
            inside.update(module.modules())
            outer_name, wrapper = wrappers.get(module, (name, module))
            yield outer_name, f"{name}." if name else "", module, wrapper


def _describe(prefix: str, model: Any, wrapper: Any, trained: Collection[str]) -> ModelRecord:
    # A user's subclass, or FSDP2's, is loaded as the class of transformers that it extends.
    classes = [cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")]
    generation = getattr(model, "generation_config", None)
    record = ModelRecord(
        prefix,
        architecture=(classes or [type(model)])[0].__name__,
        config=model.config.to_json_string(),
        generation_config=generation and generation.to_json_string(keys_to_pop=["compile_config"]),
        base=model.name_or_path or None,
        revision=getattr(model.config, "_commit_hash", None),
        dtype=dtype_name(model.dtype),
        adapters={name: config.to_dict() for name, config in getattr(wrapper, "peft_config", {}).items()},
        quantised=[plain_name(name) for weight in quantised_weights(model) for name in weight.names],
    )
    parameters = {plain_name(name): param for name, param in model.named_parameters()}
    if record.adapters:
        record.is_merged = any(vars(module).get("merged_adapters") for module in model.modules())
        record.trained = [
            n for n, param in parameters.items() if param.requires_grad or prefix + n in trained
        ]
    return record
