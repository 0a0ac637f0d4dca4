"""Give values to a model that was built on the meta device, a module at a time."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from lightning_dp.checkpoint.names import first_names, plain_name


def has_meta_tensors(root: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers()))


@torch.no_grad()
def materialise(
    root: nn.Module, device: torch.device, on_created: Callable[[Tensor], None] = lambda _: None
) -> list[str]:
    """Allocate the meta tensors and run each module's own initialisation, children first.

    Parameters keep their identity, so ties hold. `on_created` is called with each before it is initialised.
    Returns the names of the tensors that nothing has initialised, which a checkpoint may still fill.
    """
    named = [*root.named_parameters(), *root.named_buffers()]
    blank = {name: tensor for name, tensor in named if tensor.is_meta}
    blank_ids = set(map(id, blank.values()))
    for module, initialise in _initialisers(root, None, set()):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_meta:
                _allocate(tensor, device)
                if isinstance(tensor, nn.Parameter):
                    on_created(tensor)
        # A module that also has real weights, say pretrained ones, must not reset them.
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        weights = list(module.parameters())
        has_blank = any(id(tensor) in blank_ids for tensor in own + weights)
        if initialise and has_blank and blank_ids.issuperset(map(id, weights)):
            initialise()
    return [name for name, tensor in blank.items() if _is_untouched(tensor)]


def require_filled(root: nn.Module, blank: list[str], saved: Iterable[str]) -> None:
    """Raise unless the names in a checkpoint cover those that `materialise` returned."""
    first = first_names(root)
    filled = {first.get(name, name) for name in map(plain_name, saved)}
    if unfilled := [name for name in blank if plain_name(name) not in filled]:
        raise ValueError(
            f"'{unfilled[0]}' was built on the meta device and nothing gives it values ({len(unfilled)} such "
            "tensors). Add `reset_parameters()` to its module, load a checkpoint, or build it on a real "
            "device."
        )


def _initialisers(
    module: nn.Module, inherited: Callable[[nn.Module], None] | None, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, Callable[[], None] | None]]:
    seen.add(module)
    if hasattr(module, "_no_split_modules"):  # A Hugging Face model initialises all its submodules.
        inherited = getattr(module, "_init_weights", inherited)
    for child in module.children():
        if child not in seen:
            yield from _initialisers(child, inherited, seen)
    own = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    yield module, (lambda: inherited(module)) if inherited else own


def _allocate(tensor: Tensor, device: torch.device) -> None:
    real = torch.empty_like(tensor, device=device).fill_(_sentinel(tensor))
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
        if issubclass(type(tensor), nn.Parameter):
            real.__class__ = type(tensor)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def _sentinel(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return 0 if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _is_untouched(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor == _sentinel(tensor)).all())
