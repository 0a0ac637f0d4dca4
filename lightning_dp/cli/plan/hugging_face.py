"""Models from Hugging Face configs. Only classes that ship with `transformers` are ever run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from lightning_dp.cli.plan.quantities import PlanError, first_line

# These can name kernels to fetch from the Hub, or weights that are not the ones to be trained.
_DROPPED = ("attn_implementation", "experts_implementation", "quantization_config")


def from_config(source: str, overrides: dict[str, Any]) -> nn.Module:
    """`source` is a JSON file, a folder with a `config.json`, or a name on the Hub."""
    try:
        import transformers
    except ImportError:
        raise PlanError(
            f"{source!r} is read as a Hugging Face model, which needs `pip install 'transformers>=5'`."
        ) from None
    fields = _read(source)
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str):
        raise PlanError(f"{source!r} has no `model_type`, so it is not a Hugging Face model's config.")
    if kind not in transformers.CONFIG_MAPPING:
        raise PlanError(
            f"transformers {transformers.__version__} has no model type {kind!r}, and the code that "
            f"{source!r} may name is never run. Give an import path or a parameter count."
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class.from_dict(_plain(fields))
    for name in overrides:
        if not hasattr(config, name):
            raise PlanError(f"--model-arg {name!r} is not a field of {config_class.__name__}.")
    overrides = {config.attribute_map.get(name, name): value for name, value in overrides.items()}
    config = config_class.from_dict(_plain(fields | overrides))
    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named._from_config(config, dtype=torch.float32)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _read(source: str) -> Any:
    from transformers.utils import cached_file

    path = Path(source) / "config.json" if Path(source).is_dir() else Path(source)
    if not Path(source).exists():
        try:
            path = Path(cached_file(source, "config.json") or source)
        except (OSError, ValueError) as error:
            raise PlanError(
                f"{source!r} is no file, parameter count or import path, and the Hugging Face Hub gave no "
                f"config for it ({first_line(error)})."
            ) from None
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PlanError(f"Cannot read {str(path)!r} as a JSON config ({first_line(error)}).") from None


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not name.lstrip("_").startswith(_DROPPED)
    }


@contextmanager
def without_pretrained_weights() -> Iterator[None]:
    """Make `from_pretrained` in the user's code read the config alone."""
    if find_spec("transformers") is None:
        yield
        return
    from transformers import PreTrainedModel

    def build(cls: Any, name: str, *_: Any, config: Any = None, **options: Any) -> nn.Module:
        dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
        options.pop("attn_implementation", None)
        if not isinstance(config, cls.config_class):
            config = cls.config_class.from_pretrained(config or name, **options)
        return cls._from_config(config, dtype=config.dtype if dtype in (None, "auto") else dtype)

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(build)):
        yield
