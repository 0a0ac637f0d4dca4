"""Post-accumulate hooks: the engine's own, and the user's, which must wait for the averaged gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch._dynamo.decorators import skip
from torch.utils.hooks import RemovableHandle

from lightning_dp.comm.control import ControlPlane

Hook = Callable[[Tensor], None]

untraced = skip
"""`torch.compiler.disable` without its cost on each call. What the function calls needs its own mark."""


class _Watched(NamedTuple):
    param: Tensor
    hooks: dict[int, Any]
    own: RemovableHandle


class _Deferred:
    """Takes the place of a user's hook, whose handle still removes it."""

    def __init__(self, hook: Hook, due: set[int]) -> None:
        self.hook = hook
        self._due = due

    def __call__(self, param: Tensor) -> None:
        self._due.add(id(param))


class GradientHooks:
    def __init__(self, control: ControlPlane) -> None:
        self.due: set[int] = set()
        """The ids of the parameters whose hooks autograd has called since the last `run`."""
        self._control = control
        self._watched: dict[int, _Watched] = {}

    def watch(self, param: Tensor, own_hook: Hook) -> None:
        """Frozen ones too, since a plain `backward()` is the first sign that they have thawed."""
        if id(param) not in self._watched and not param.is_inference():
            required = param.requires_grad
            own = param.requires_grad_().register_post_accumulate_grad_hook(own_hook)
            param.requires_grad_(required)
            self._watched[id(param)] = _Watched(param, param._post_accumulate_grad_hooks, own)

    def defer(self) -> bool:
        """Hold back the user's hooks, and tell whether there are any."""
        hooked = [watched for watched in self._watched.values() if len(watched.hooks) > 1]
        for _, hooks, own in hooked:
            for key, hook in hooks.items():
                if key != own.id and not isinstance(hook, _Deferred):
                    hooks[key] = _Deferred(hook, self.due)
        return bool(hooked)

    def run(self) -> None:
        """Call the hooks that are due on any rank, on all ranks, after a reduction."""
        due = self._control.maximum([key in self.due for key in self._watched])
        self.due.clear()
        for watched, is_due in zip(list(self._watched.values()), due, strict=True):
            for hook in list(watched.hooks.values()) if is_due else ():
                if isinstance(hook, _Deferred):
                    hook.hook(watched.param)

    def close(self) -> None:
        while self._watched:
            _, hooks, own = self._watched.popitem()[1]
            own.remove()
            hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, _Deferred)})
