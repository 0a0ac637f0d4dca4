"""The namespace of Lightning for which this copy of the glue was loaded."""

from lightning_dp._namespaces import mixing, namespace_of
from lightning_dp.strategies._lightning import LightningModule, Trainer


def advice(instance: object) -> str:
    return mixing.advice(type(instance).__name__, namespace_of(LightningModule))


def mixed(instance: object) -> TypeError:
    return TypeError(f"The two namespaces of Lightning are mixed. This is the {advice(instance)}.")


def require_own_trainer(instance: object, trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise mixed(instance)
