"""Find the blocks of a model: the modules whose parameters are gathered and released together."""

from collections.abc import Iterator

from torch import nn

from lightning_dp.strategies.policies import Policy, select_modules

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(root: nn.Module, policy: Policy) -> list[nn.Module]:
    """What `policy` chooses or, with none, the repeated layers. Outer blocks come first."""
    chosen = (
        list(_repeated(root, set())) if policy is None else select_modules("auto_wrap_policy", policy, root)
    )
    return [module for module in dict.fromkeys(chosen) if _is_callable_with_parameters(module)]


def _repeated(parent: nn.Module, indivisible: set[str]) -> Iterator[nn.Module]:
    indivisible = indivisible | set(getattr(parent, "_no_split_modules", None) or ())  # Hugging Face's list
    children = [child for child in parent.children() if next(child.parameters(), None) is not None]
    classes = [type(child) for child in children]
    for child in children:
        repeats = isinstance(parent, _CONTAINERS) and classes.count(type(child)) > 1
        named = indivisible and any(type(module).__name__ in indivisible for module in child.modules())
        if type(child).__name__ in indivisible or (
            repeats and not named and _is_callable_with_parameters(child)
        ):
            yield child
        else:
            yield from _repeated(child, indivisible)


def _is_callable_with_parameters(module: nn.Module) -> bool:
    # A compiled module has its `forward` on the instance.
    has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
    return has_forward and next(module.parameters(), None) is not None
