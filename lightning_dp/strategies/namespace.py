"""Tell users who mix `lightning.pytorch` and `pytorch_lightning` which import they need."""

from lightning_dp.strategies._lightning import Trainer

_OURS = Trainer.__module__.partition(".trainer")[0]
_OTHER, _ITS_HOME = (
    ("lightning.pytorch", "lightning_dp")
    if _OURS == "pytorch_lightning"
    else ("pytorch_lightning", "lightning_dp.pl")
)


def advice(instance: object) -> str:
    return f"{type(instance).__name__} is for `{_OURS}`; for `{_OTHER}`, import it from `{_ITS_HOME}`"


def require_own_trainer(instance: object, trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"The two namespaces of Lightning are mixed. This {advice(instance)}.")
