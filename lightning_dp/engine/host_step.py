"""Give an optimizer that steps on the CPU its scalars there."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer


@contextmanager
def scalars_on_host(optimizer: Optimizer) -> Iterator[None]:
    """A loss scale, an overflow flag or a rate may be a tensor on the device.

    torch's fused optimizers would copy it with `non_blocking=True`, and read it before it has arrived.
    """
    places = [
        (fields, key, value)
        for fields in (vars(optimizer), *optimizer.param_groups)
        for key, value in fields.items()
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu
    ]
    copies = [value.cpu() for *_, value in places]
    for (fields, key, _), copy in zip(places, copies, strict=True):
        fields[key] = copy
    try:
        yield
    finally:
        for (fields, key, value), copy in zip(places, copies, strict=True):
            if fields.get(key) is copy:
                fields[key] = value.copy_(copy) if copy._version else value
