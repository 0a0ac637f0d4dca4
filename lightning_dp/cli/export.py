"""Turn a checkpoint into a full Lightning file, or its weights into safetensors."""

import pickle
import sys
from argparse import ArgumentParser, Namespace

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.opening import export_full, export_safetensors, open_checkpoint, select_weights
from lightning_dp.checkpoint.storage import Location


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="the sharded folder or full file to read: a path or an fsspec URL")
    add("output", help="the file to write: safetensors if so named, or else a full checkpoint")
    add(
        "--strip-prefix",
        default="",
        metavar="PREFIX",
        help="for safetensors: keep only the weights under this prefix, such as 'model.', and remove it",
    )
    add("--trust", action="store_true", help="unpickle objects in the checkpoint, which can run any code")


def run(arguments: Namespace) -> None:
    try:
        _export(arguments.checkpoint, arguments.output, arguments.strip_prefix, arguments.trust)
    except pickle.UnpicklingError:
        sys.exit(
            f"lightning-dp export: '{arguments.checkpoint}' holds pickled objects, such as hyperparameters "
            "of your own classes. If you trust it, pass --trust."
        )
    except (CheckpointError, OSError, ValueError, ImportError) as error:
        sys.exit(f"lightning-dp export: {error}")
    print(f"Wrote {arguments.output}")


def _export(source: str, output: str, prefix: str, trust: bool) -> None:
    to_safetensors = output.endswith(".safetensors")
    if prefix and not to_safetensors:
        raise ValueError("--strip-prefix needs a .safetensors output; a full file keeps the module's keys.")
    if Location.of(output) == Location.of(source):
        raise ValueError("The output is the checkpoint itself. Choose another name.")
    if Location.of(output).is_folder:
        raise ValueError(f"'{output}' is a folder. Name a file, such as '{output}/model.safetensors'.")
    checkpoint = open_checkpoint(source, weights_only=not trust)
    if to_safetensors:
        export_safetensors(select_weights(checkpoint, prefix), output)
    else:
        export_full(checkpoint, output)
