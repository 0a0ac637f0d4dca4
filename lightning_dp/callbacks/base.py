"""What our callbacks share."""

from typing import NoReturn

from lightning_dp.strategies import namespace
from lightning_dp.strategies._lightning import Callback


class BaseCallback(Callback):
    def __getitem__(self, _index: int) -> NoReturn:
        """A Trainer of the other namespace takes a lone callback for a list of them."""
        raise namespace.mixed(self)
