"""Turn a checkpoint into a full Lightning file, a safetensors file, or a folder for Hugging Face."""

import pickle
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from lightning_dp.checkpoint.format import PRIVATE_KEY, CheckpointError
from lightning_dp.checkpoint.opening import export_full, export_safetensors, open_checkpoint, select_weights
from lightning_dp.checkpoint.storage import Location

_FOLDER_OPTIONS = ("merge", "dtype", "max_shard_size", "base", "tokenizer", "adapter", "adapter_config")
_DEFAULT_SHARD_BYTES = 5 * 10**9
_PEFT_KEY = re.compile(r"(^|\.)(base_model\.model|base_layer|lora_[AB]|prompt_encoder)\.")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="the sharded folder or full file to read: a path or an fsspec URL")
    add("output", help="the file to write, or the folder for --format hf")
    add(
        "--format",
        choices=("full", "safetensors", "hf"),
        help="hf is a folder for `from_pretrained`; by default safetensors if so named, or else full",
    )
    add(
        "--strip-prefix",
        default="",
        metavar="PREFIX",
        help="keep only the weights under this prefix, such as 'model.', and remove it; for hf, which model",
    )
    add("--trust", action="store_true", help="unpickle objects in the checkpoint, which can run any code")
    add = parser.add_argument_group("options of --format hf").add_argument
    add("--merge", action="store_true", help="merge a peft adapter into the model, and write the whole model")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="by default that of the saved weights")
    add("--max-shard-size", type=_size, metavar="SIZE", help="the most weights in one file; by default 5GB")
    add(
        "--base",
        metavar="NAME",
        help="the name or folder of the pretrained model, if it has moved or is not recorded",
    )
    add("--tokenizer", metavar="NAME", help="the name or folder of the tokenizer; by default the base's")
    add("--adapter", metavar="NAME", help="which adapter, if the model has several")
    add(
        "--adapter-config",
        metavar="FOLDER",
        help="the folder with peft's adapter_config.json, if the checkpoint does not record it",
    )


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())) or not float(
        match[1]
    ):
        raise ArgumentTypeError(f"'{text}' is not a size, such as 5GB or 500MiB")
    return max(1, int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")))


def run(arguments: Namespace) -> None:
    try:
        (_export_folder if arguments.format == "hf" else _export_file)(arguments)
    except pickle.UnpicklingError:
        sys.exit(
            f"lightning-dp export: '{arguments.checkpoint}' holds pickled objects, such as hyperparameters "
            "of your own classes. If you trust it, pass --trust."
        )
    except (CheckpointError, OSError, ValueError, ImportError) as error:
        sys.exit(f"lightning-dp export: {error}")
    print(f"Wrote {arguments.output}")


def _open(arguments: Namespace) -> dict[str, Any]:
    try:
        return open_checkpoint(arguments.checkpoint, weights_only=not arguments.trust)
    except pickle.UnpicklingError as error:
        if "torchao." not in str(error):
            raise
    import_module("torchao.quantization")  # which tells torch that its tensors are safe to load
    return open_checkpoint(arguments.checkpoint, weights_only=True)


def _export_folder(arguments: Namespace) -> None:
    if find_spec("transformers") is None:
        raise ImportError("--format hf needs transformers. Install `lightning-dp[hf]`.")
    from lightning_dp.checkpoint.huggingface.export import ExportOptions, export_folder
    from lightning_dp.checkpoint.huggingface.folder import require_writable

    folder = require_writable(arguments.output)
    options = {name: getattr(arguments, name) for name in ("strip_prefix", *_FOLDER_OPTIONS)}
    options["dtype"] = arguments.dtype and getattr(torch, arguments.dtype)
    options["max_shard_size"] = arguments.max_shard_size or _DEFAULT_SHARD_BYTES
    checkpoint = _open(arguments)
    export_folder(checkpoint, folder, ExportOptions(**options))


def _export_file(arguments: Namespace) -> None:
    source, output, prefix = arguments.checkpoint, arguments.output, arguments.strip_prefix
    to_safetensors = (
        arguments.format == "safetensors" if arguments.format else output.endswith(".safetensors")
    )
    if given := [name for name in _FOLDER_OPTIONS if getattr(arguments, name)]:
        raise ValueError(f"--{given[0].replace('_', '-')} needs --format hf.")
    if prefix and not to_safetensors:
        raise ValueError("--strip-prefix needs a .safetensors output; a full file keeps the module's keys.")
    if Location.of(output) == Location.of(source):
        raise ValueError("The output is the checkpoint itself. Choose another name.")
    if Location.of(output).is_folder:
        raise ValueError(f"'{output}' is a folder. Name a file, or pass --format hf.")
    checkpoint = _open(arguments)
    if to_safetensors:
        weights = select_weights(checkpoint, prefix)
        _check_file_is_a_model(checkpoint, weights, prefix, output)
        export_safetensors(weights, output)
    else:
        export_full(checkpoint, output)


def _check_file_is_a_model(
    checkpoint: Mapping[str, Any], weights: Mapping[str, Any], prefix: str, output: str
) -> None:
    """`from_pretrained` gives random values to the weights that it does not find under its own keys."""
    if any(map(_PEFT_KEY.search, weights)):
        problem = "has a peft adapter's keys"
        if output.rpartition("/")[2] in ("model.safetensors", "adapter_model.safetensors"):
            raise ValueError(
                f"'{output}' would have a peft adapter's keys, and `from_pretrained` would load random "
                "weights instead. Export a folder with --format hf, or give the file another name."
            )
    elif any(key.startswith(prefix) for key in checkpoint.get(PRIVATE_KEY, {}).get("omitted", ())):
        problem = "lacks the frozen weights, which the checkpoint leaves out"
    else:
        return
    print(f"Warning: '{output}' {problem}. For `from_pretrained`, use --format hf.", file=sys.stderr)
