"""Choose a model's blocks for sharding and for activation checkpointing.

A policy selects modules by class, by class name, or as torch's FSDP wrap policies do.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_dp._compat.patches import override_on
from lightning_dp.engine.interop.module_copies import hide_from_copies

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

# LightningCLI needs the union spelled out to parse it. `Any` stands for torch's private policy class.
Policy = list[str] | str | set[type[nn.Module]] | Callable[..., bool] | Any


def check_policy(argument: str, policy: Policy) -> None:
    if not (policy is None or _is_torch_policy(policy) or all(map(_is_class_or_name, _members(policy)))):
        raise TypeError(
            f"`{argument}` takes module classes, their names, or one of torch's FSDP wrap policies, "
            f"but got {policy!r}."
        )


def select_modules(argument: str, policy: Policy, root: nn.Module) -> list[nn.Module]:
    """Return the modules below `root` that `policy` chooses, outer ones first."""
    chosen: set[nn.Module] = set()
    if hasattr(policy, "_run_policy"):
        chosen = set(policy._run_policy(root, set(), {}))
    elif _is_torch_policy(policy):
        _run_function(policy, root, chosen)  # type: ignore[arg-type]
    else:
        for member in _members(policy):
            matches = {module for module in root.modules() if _matches(module, member)}
            if not matches and isinstance(member, str):
                raise _no_match(f"'{member}' in `{argument}`", root)
            chosen |= matches
    selected = [module for module in root.modules() if module in chosen and module is not root]
    if not selected and policy:
        raise _no_match(f"`{argument}`", root)
    return selected


def find_blocks(root: nn.Module, policy: Policy) -> list[nn.Module]:
    """Return the modules to unshard as units, outer ones first. The default is the repeated layers."""
    chosen = _repeated(root, set()) if policy is None else select_modules("auto_wrap_policy", policy, root)
    return [module for module in dict.fromkeys(chosen) if _is_callable_with_parameters(module)]


def recompute_in_backward(modules: list[nn.Module], undo: ExitStack) -> None:
    """Apply activation checkpointing, without changing the modules' names, classes or state dict keys."""
    for module in modules:
        has_state = any(set(m._buffers) - m._non_persistent_buffers_set for m in module.modules())
        hide_from_copies(module)
        forward = partial(_checkpointed, module.forward, module if has_state else None)
        override_on(module, "forward", update_wrapper(forward, module.forward), undo)


def _run_function(policy: Callable[..., bool], module: nn.Module, chosen: set[nn.Module]) -> int:
    """Apply a policy function from the leaves up, and return how many elements are in chosen modules."""
    numel = sum(param.numel() for param in module.parameters())
    if not policy(module=module, recurse=True, nonwrapped_numel=numel):
        return 0
    covered = sum(_run_function(policy, child, chosen) for child in module.children())
    if policy(module=module, recurse=False, nonwrapped_numel=numel - covered):
        chosen.add(module)
        return numel
    return covered


def _is_torch_policy(policy: Policy) -> bool:
    return not isinstance(policy, type | nn.Module) and (callable(policy) or hasattr(policy, "_run_policy"))


def _members(policy: Policy) -> Collection[Any]:
    return policy if isinstance(policy, set | frozenset | list | tuple) else [policy]


def _is_class_or_name(member: Any) -> bool:
    return isinstance(member, str) or (isinstance(member, type) and issubclass(member, nn.Module))


def _matches(module: nn.Module, member: type | str) -> bool:
    if isinstance(member, type):
        return isinstance(module, member)
    # The path before the name is not compared: `torch.nn.Linear` is not where that class is defined.
    return member.strip().rpartition(".")[2] in (cls.__name__ for cls in type(module).__mro__)


def _no_match(what: str, root: nn.Module) -> ValueError:
    classes = sorted({type(module).__name__ for module in root.modules() if module is not root})
    return ValueError(f"{what} matches no submodule of the model, which has: {', '.join(classes)}.")


def _repeated(parent: nn.Module, indivisible: set[str]) -> Iterator[nn.Module]:
    indivisible = indivisible | set(getattr(parent, "_no_split_modules", None) or ())  # Hugging Face's list
    children = [child for child in parent.children() if next(child.parameters(), None) is not None]
    classes = [type(child) for child in children]
    for child in children:
        repeats = isinstance(parent, _CONTAINERS) and classes.count(type(child)) > 1
        named = indivisible and any(type(module).__name__ in indivisible for module in child.modules())
        is_layer = repeats and not named and _is_callable_with_parameters(child)
        if type(child).__name__ in indivisible or is_layer:
            yield child
        else:
            yield from _repeated(child, indivisible)


def _is_callable_with_parameters(module: nn.Module) -> bool:
    # A compiled module has its `forward` on the instance.
    has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
    return has_forward and next(module.parameters(), None) is not None


def _checkpointed(
    forward: Callable[..., Any], stateful: nn.Module | None, /, *args: Any, **kwargs: Any
) -> Any:
    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:  # Avoids `checkpoint`'s own keywords.
        return forward(*args, **kwargs)

    if stateful is None:
        return checkpoint(run, args, kwargs, use_reentrant=False)
    return checkpoint(run, args, kwargs, use_reentrant=False, context_fn=partial(_contexts, stateful))


def _contexts(module: nn.Module) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    return nullcontext(), _BuffersAsBefore(module)


class _BuffersAsBefore(AbstractContextManager[None]):
    """Recompute on copies of the buffers as forward found them, so that BatchNorm counts a batch once."""

    def __init__(self, module: nn.Module) -> None:
        self._before = [
            (owner._buffers, name, buffer.clone())
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and name not in owner._non_persistent_buffers_set
        ]

    def __enter__(self) -> None:
        self._real = [buffers[name] for buffers, name, _ in self._before]
        for buffers, name, before in self._before:
            buffers[name] = before.clone()

    def __exit__(self, *_: object) -> None:
        for (buffers, name, _before), real in zip(self._before, self._real, strict=True):
            buffers[name] = real
