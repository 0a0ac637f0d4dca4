"""Tell users who mix the two namespaces which import they need."""

import re
import sys
from functools import partial
from typing import Any

from lightning_dp._namespaces import FIRST, OUR_PACKAGE, SECOND
from lightning_dp._namespaces.hooks import after_import

_GLUE_CLASS = re.compile(
    r"\blightning_dp\.(pl\.)?(?:\w+\.)*(\w+Strategy|LRScaling|ScalingEfficiency|GradientNoiseScale)\b"
)


def advice(name: str, made_for: str) -> str:
    other = SECOND if made_for == FIRST else FIRST
    return f"{name} for `{made_for}`; for `{other}`, import it from `{OUR_PACKAGE[other]}`"


def advise_on_configs() -> None:
    """LightningCLI rejects a `class_path` of the other namespace before any code of the class runs."""
    for namespace in OUR_PACKAGE:
        after_import(f"{namespace}.cli", partial(_extend_errors, namespace))


def _extend_errors(namespace: str) -> None:
    parser_class = sys.modules[f"{namespace}.cli"].LightningArgumentParser

    def error(parser: Any, message: str, *args: Any, **kwargs: Any) -> None:
        for is_second, name in _GLUE_CLASS.findall(message):
            hint = f"Write `class_path: {OUR_PACKAGE[namespace]}.{name}`."
            if bool(is_second) != (namespace == SECOND) and hint not in message:
                message += f"\nThe two namespaces are mixed: this LightningCLI is from `{namespace}`. {hint}"
        super(parser_class, parser).error(message, *args, **kwargs)

    parser_class.error = error
