"""Policies choose modules: by class, by class name, or as torch's FSDP wrap policies do."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

# Spelled out, and with `Any` for torch's private policy class, so that LightningCLI can parse it.
Policy = list[str] | str | set[type[nn.Module]] | Callable[..., bool] | Any


def check_policy(argument: str, policy: Policy) -> None:
    if not (policy is None or _is_torch_policy(policy) or all(map(_is_class_or_name, _members(policy)))):
        raise TypeError(
            f"`{argument}` takes module classes, their names, or one of torch's FSDP wrap policies, "
            f"but got {policy!r}."
        )


def select_modules(argument: str, policy: Policy, root: nn.Module) -> list[nn.Module]:
    """The modules below `root` that `policy` chooses, outer ones first."""
    if hasattr(policy, "_run_policy"):
        chosen = set(policy._run_policy(root, set(), {}))
    elif _is_torch_policy(policy):
        chosen = set()
        _run_function(policy, root, chosen)  # type: ignore[arg-type]
    else:
        chosen = set()
        for member in _members(policy):
            matches = {module for module in root.modules() if _matches(module, member)}
            if not matches and isinstance(member, str):
                raise _no_match(f"'{member}' in `{argument}`", root)
            chosen |= matches
    selected = [module for module in root.modules() if module in chosen and module is not root]
    if not selected and policy:
        raise _no_match(f"`{argument}`", root)
    return selected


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
