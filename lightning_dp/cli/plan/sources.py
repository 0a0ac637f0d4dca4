"""Build the model that the user names on the meta device: from code, a config or a parameter count."""

import importlib
import json
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import yaml  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_dp._compat.namespaces import FIRST, SECOND, lightning_base
from lightning_dp.cli.plan.finetuning import linear_layers, quantise
from lightning_dp.cli.plan.quantities import PlanError, first_line, parameter_count, weight_dtype

_COUNT = re.compile(r"\s*[-+]?[\d.][\d.,_ ]*([eEx][-+]?\d+)?\s*[A-Za-z]*\s*")
_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+|.+\.py(:[\w.]+)?")
# These fields of a Hugging Face config can name kernels to download, or weights that would not be trained.
_IGNORED_FIELDS = ("attn_implementation", "experts_implementation", "quantization_config")
_WIDTH_PER_BLOCK = 128  # as in GPT-3 and Llama
_VOCABULARY = 32_000


@dataclass(frozen=True)
class ModelSource:
    """Where the model comes from: a name from the command line, its arguments, and any config."""

    name: str
    arguments: dict[str, Any]
    config: dict[str, Any] | None
    """A LightningCLI config."""

    @classmethod
    def of(cls, name: str, config_file: str | None, assignments: list[str]) -> "ModelSource":
        arguments = dict(map(_assignment, assignments))
        if config_file is None and name.lower().endswith((".yaml", ".yml")):
            config_file, name = name, ""
        if config_file is None:
            return cls(name, arguments, None)
        config = _read_config(config_file)
        section = config["model"]
        if not (name := name or section.get("class_path")):
            raise PlanError(
                f"The `model` section of {config_file!r} has no `class_path`. Name the class too: "
                f"lightning-dp plan package.module.Class --config {config_file}"
            )
        saved = section.get("init_args") or {} if "class_path" in section else section
        return cls(str(name), saved | section.get("dict_kwargs", {}) | arguments, config)

    @property
    def is_users_code(self) -> bool:
        is_other_file = Path(self.name).exists() and not self.name.endswith(".py")
        named = _IMPORT_PATH.fullmatch(self.name) and not self.name.endswith(".json")
        return self.config is not None or bool(named and not is_other_file)

    def trainer_setting(self, name: str) -> str | None:
        trainer = (self.config or {}).get("trainer")
        return None if not isinstance(trainer, dict) or trainer.get(name) is None else str(trainer[name])

    def optimizer(self) -> Callable[..., Any] | None:
        """A factory for the config's `optimizer`, which LightningCLI uses instead of the module's own."""
        if not (section := (self.config or {}).get("optimizer")):
            return None
        section = {"class_path": section} if isinstance(section, str) else section
        name = section["class_path"]
        factory = getattr(torch.optim, name, None) or imported(name)
        given = (section.get("init_args") or {}) | section.get("dict_kwargs", {})
        return partial(factory, **_typed(factory, given, skip={1}))

    def build(self, precision: str) -> tuple[nn.Module, str]:
        """Return the model and a description of it."""
        try:
            model, description = self._build(precision)
        except PlanError:
            raise
        except (Exception, SystemExit) as error:
            hint = " Give arguments as --model-arg NAME=VALUE." if isinstance(error, TypeError) else ""
            if hint and (empty := [name for name, value in self.arguments.items() if value is None]):
                hint += f" These have no value: {', '.join(empty)}."
            raise PlanError(f"Cannot build {self.name!r} ({first_line(error)}).{hint}") from error
        for name, param in model.named_parameters():
            if nn.parameter.is_lazy(param):
                raise PlanError(f"'{name}' is lazy and has no size yet. Use a layer with explicit sizes.")
        if not any(param.requires_grad and param.numel() for param in model.parameters()):
            raise PlanError(f"{self.name!r} has no trainable parameters.")
        return model, description

    def _build(self, precision: str) -> tuple[nn.Module, str]:
        if self.is_users_code:
            factory = _resolve(self.name)
            model = _on_meta(lambda: self._construct(factory, precision))
            return model, type(model).__name__
        path = Path(self.name).expanduser()
        if _COUNT.fullmatch(self.name) and not (path.is_file() or (path / "config.json").exists()):
            if self.arguments:
                raise PlanError("--model-arg needs an import path or a config, not a parameter count.")
            with torch.device("meta"):
                assumed = AssumedTransformer(parameter_count(self.name))
            return assumed, f"an assumed transformer ({assumed.shape})"
        if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)", self.name):
            raise PlanError(f"There is no file or folder {self.name!r}.")
        model = model_from_config(str(path) if path.exists() else self.name, self.arguments)
        return model, type(model).__name__

    def _construct(self, factory: Any, precision: str) -> nn.Module:
        with without_pretrained_weights():
            if isinstance(factory, nn.Module):
                raise PlanError(
                    f"{self.name!r} is a model that is built already. Name a class or a function."
                )
            model = factory(**(self.arguments if self.config is None else _typed(factory, self.arguments)))
            if not isinstance(model, nn.Module):
                raise PlanError(f"{self.name!r} gave a {type(model).__name__}, not a torch module.")
            model = getattr(model, "_orig_mod", model)  # from inside `torch.compile`
            if lightning_base(type(model)):
                _configure(model, precision)
        return model


def has_own_hook(model: nn.Module, name: str) -> bool:
    cls = type(model)
    return getattr(cls, name, None) is not getattr(lightning_base(cls), name, None)


def _configure(module: Any, precision: str) -> None:
    module.trainer = _FakeTrainer(module)
    if not has_own_hook(module, "configure_model") and not [*module.parameters()]:
        module.setup("fit")  # only as a last resort, since it often loads data
    with _default_dtype(weight_dtype(precision) or torch.float32):
        module.configure_model()


@dataclass
class _FakeTrainer:
    """Has what `configure_model` and `configure_optimizers` commonly read. No size depends on the values."""

    model: nn.Module
    estimated_stepping_batches = max_steps = max_epochs = 1000
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    global_rank = local_rank = global_step = current_epoch = 0
    is_global_zero = True
    progress_bar_callback = None


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name.isidentifier()):
        raise PlanError(f"--model-arg {text!r} is not valid. Write NAME=VALUE, such as depth=12.")
    for read in (int, float, yaml.safe_load):  # to YAML, 1e-3 is a string
        with suppress(ValueError, yaml.YAMLError):
            return name, None if value == "None" else read(value)
    return name, value


def _read_config(file: str) -> dict[str, Any]:
    try:
        config = yaml.safe_load(Path(file).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise PlanError(f"Cannot read {file!r}: {' '.join(str(error).split())}") from None
    config = config.get("fit", config) if isinstance(config, dict) else None
    if not isinstance(config, dict) or not isinstance(config.get("model"), dict | str):
        raise PlanError(f"{file!r} has no `model` section, so it is not a LightningCLI config of a model.")
    return config | {"model": {"class_path": config["model"]}} if isinstance(config["model"], str) else config


def _typed(factory: Callable[..., Any], arguments: dict[str, Any], skip: Any = None) -> dict[str, Any]:
    """Convert arguments as LightningCLI does, building nested `class_path`s. `skip={1}` omits the first."""
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    add = parser.add_class_arguments if isinstance(factory, type) else parser.add_function_arguments
    known = add(factory, skip=skip, fail_untyped=False)
    names = {name.partition(".")[0] for name in known}
    parsed = parser.parse_object({name: value for name, value in arguments.items() if name in names})
    return arguments | vars(parser.instantiate_classes(parsed))


def imported(name: str) -> Any:
    if "" not in sys.path:
        sys.path.insert(0, "")  # `python -m` does this, but an installed command does not
    return pkgutil.resolve_name(name)


def _resolve(name: str) -> Any:
    file, _, attribute = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not file.endswith(".py"):
        target = imported(name)
    elif (path := Path(file).expanduser().resolve()).is_file():
        sys.path[:0] = str(path.parent), ""  # the file's folder, and the working directory
        target = importlib.import_module(path.stem)
        if Path(target.__file__ or "").resolve() != path:
            raise PlanError(f"{file!r} has the name of another module, {path.stem!r}. Rename it.")
        for part in filter(None, attribute.split(".")):
            target = getattr(target, part)
    else:
        raise PlanError(f"There is no file {file!r}.")
    if not isinstance(target, type(sys)):
        return target
    classes = [c for c in vars(target).values() if isinstance(c, type) and issubclass(c, nn.Module)]
    classes = [c for c in classes if not c.__module__.startswith(("torch.", FIRST, SECOND))]
    classes = [c for c in classes if lightning_base(c)] or classes
    if len(classes) != 1:
        found = f" It has: {', '.join(c.__name__ for c in classes)}." if classes else ""
        raise PlanError(f"Say which class or function makes the model, as in {name}:Name.{found}")
    return classes[0]


def _on_meta(construct: Callable[[], nn.Module]) -> nn.Module:
    def to_meta(_module: nn.Module, _name: str, param: nn.Parameter) -> nn.Parameter | None:
        if param.is_meta or nn.parameter.is_lazy(param):
            return None
        return nn.Parameter(param.detach().to("meta"), param.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            with torch.device("meta"):
                return construct()
        except RuntimeError:
            # The constructor reads a tensor's values, so move only parameters to meta, as they are made.
            return construct()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def model_from_config(source: str, overrides: dict[str, Any]) -> nn.Module:
    """Build a Hugging Face model, running only classes that ship with `transformers`.

    `source` is a JSON file, a folder with a `config.json`, or a name on the Hub.
    """
    try:
        import transformers
    except ImportError:
        raise PlanError(
            f"{source!r} is read as a Hugging Face model, which needs `pip install 'transformers>=5'`."
        ) from None
    fields = _read_hf_config(source)
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str):
        raise PlanError(f"{source!r} has no `model_type`, so it is not a Hugging Face model's config.")
    if kind not in transformers.CONFIG_MAPPING:
        raise PlanError(
            f"transformers {transformers.__version__} has no model type {kind!r}, and the code that "
            f"{source!r} may name is never run. Give an import path or a parameter count."
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class.from_dict(_without_ignored(fields))
    for name in overrides:
        if not hasattr(config, name):
            raise PlanError(f"--model-arg {name!r} is not a field of {config_class.__name__}.")
    overrides = {config.attribute_map.get(name, name): value for name, value in overrides.items()}
    config = config_class.from_dict(_without_ignored(fields | overrides))
    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named._from_config(config, dtype=torch.float32)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _read_hf_config(source: str) -> Any:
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


def _without_ignored(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_ignored(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not name.lstrip("_").startswith(_IGNORED_FIELDS)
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
        attention = "eager" if options.pop("attn_implementation", None) == "eager" else None
        quantisation = options.pop("quantization_config", None)
        if not isinstance(config, cls.config_class):
            config = cls.config_class.from_pretrained(config or name, **options)
        dtype = config.dtype if dtype in (None, "auto") else dtype
        model = cls._from_config(config, dtype=dtype, attn_implementation=attention)
        for bits, kind in ((4, "nf4"), (8, "int8")):
            if getattr(quantisation, f"load_in_{bits}bit", False):
                layers = linear_layers([model])
                layers.pop(model.get_output_embeddings(), None)
                undo.callback(quantise, layers, kind)  # Until then, the user's code may cast the weights.
        return model

    with ExitStack() as undo, patch.object(PreTrainedModel, "from_pretrained", classmethod(build)):
        yield


class TransformerBlock(nn.Module):
    """One block of `AssumedTransformer`."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.heads = width // _WIDTH_PER_BLOCK
        self.mlp_norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # only a module with a `forward` counts as a block
        raise NotImplementedError


class AssumedTransformer(nn.Module):
    """A Llama-shaped model for a bare parameter count, never run. Its MLP is sized to reach `count`."""

    def __init__(self, count: int) -> None:
        super().__init__()
        depth = round((count / 12 / _WIDTH_PER_BLOCK**2) ** (1 / 3))  # a block has about 12 width² parameters
        width = _WIDTH_PER_BLOCK * depth
        vocabulary = min(_VOCABULARY, count // (10 * width))
        per_block = (count - (2 * vocabulary + 1) * width) / depth
        hidden = round((per_block - 4 * width**2 - 2 * width) / (3 * width))
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, hidden) for _ in range(depth))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.shape = f"{depth} blocks of width {width}, gated MLP of {hidden}, vocabulary of {vocabulary}"
