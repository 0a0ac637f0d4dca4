"""An optimizer's state, sharded inside `optimizer.state` but whole in `state_dict` and `load_state_dict`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.engine.layout import Holders
from lightning_dp.engine.movement import Move, cut, move_state
from lightning_dp.engine.registry import Entry, Registry, parameters_of

_CPU = torch.device("cpu")


class OptimizerState:
    def __init__(self, optimizer: Optimizer, number: int, registry: Registry, control: ControlPlane) -> None:
        self.optimizer = optimizer
        self.number = number
        self.holders: Mapping[int, Holders] = {}
        """By parameter index; a missing one is whole on every rank."""
        self._mastered: set[int] = set()
        self._registry = registry
        self._control = control
        self._receiving = True
        self._loading: dict[Tensor, Any] = {}
        self._hooks = []
        if hasattr(optimizer, "_optimizer_state_dict_post_hooks"):  # wrappers may skip `Optimizer.__init__`
            self._hooks = [
                optimizer.register_state_dict_post_hook(self._make_whole, prepend=True),
                optimizer.register_load_state_dict_pre_hook(self._cut_before_load),
                optimizer.register_load_state_dict_post_hook(self._upcast_after_load, prepend=True),
            ]

    def move_to(self, holders: Mapping[int, Holders], mastered: set[int], device: torch.device) -> None:
        """Follow a new layout. All ranks must call it, after a meeting."""
        holders = {index: held for index, held in holders.items() if held is not None}
        entries, state = self._registry.entries, self.optimizer.state
        moves = [
            Move(index, entries[index].geometry, self.holders.get(index), holders.get(index))
            for index in sorted(self.holders.keys() | holders.keys())
        ]
        moved = move_state(moves, lambda index: state.pop(entries[index].param, {}), self._control, device)
        for index, values in moved:
            if values:
                state[entries[index].param] = values
        for index in mastered - self._mastered:
            if (param := entries[index].param) in state:
                state[param] = _upcast(state[param], param)
        self.holders, self._mastered = holders, mastered

    def unshard(self) -> None:
        """Leave an ordinary optimizer behind. All ranks must call it."""
        if self.holders:
            self._control.meet(Intent.SET_UP, self.number)
            device = self._registry.entries[next(iter(self.holders))].param.device
            self.move_to({}, self._mastered, device)
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def only_to_rank_zero(self) -> Iterator[None]:
        self._receiving = self._control.rank == 0
        try:
            yield
        finally:
            self._receiving = True

    def serve_read(self, requests: list[Request]) -> dict[int, Any]:
        """Send the sharded state to the ranks that want it, and return what this rank gets."""
        readers = [request.rank for request in requests if request.subject == self.number and request.detail]
        if not readers:
            return {}
        entries, state = self._registry.entries, self.optimizer.state
        moves = [
            Move(index, geometry, held, dict.fromkeys(readers, geometry.everything))
            for index, held in self.holders.items()
            for geometry in [entries[index].geometry]
        ]

        def fetch(index: int) -> Any:
            return tree_map_only(Tensor, Tensor.cpu, state.get(entries[index].param, {}))

        return dict(move_state(moves, fetch, self._control, _CPU))

    def _make_whole(self, _: Optimizer, packed: dict[str, Any]) -> None:
        if not self.holders:
            return
        requests = self._control.meet(Intent.READ_OPTIMIZER_STATE, self.number, self._receiving)
        whole = self._control.services[Intent.READ_OPTIMIZER_STATE](requests)
        state = packed["state"]
        for key, entry in self._entries_by_key(packed):
            values = state.pop(key, None)
            if entry.index in self.holders:
                values = whole.get(entry.index) if isinstance(whole, dict) else None
            if values:
                state[key] = values

    def _cut_before_load(self, _: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        sizes = [[len(group["params"]) for group in side] for side in (packed["param_groups"], self._groups)]
        if sizes[0] != sizes[1]:
            return packed  # torch's own error follows
        state = dict(packed["state"])
        self._loading = {}
        for key, entry in self._entries_by_key(packed):
            if key not in state:
                continue
            if (held := self.holders.get(entry.index)) is not None:
                _require_fitting(state[key], entry, len(held))
                if self._control.rank not in held:
                    del state[key]
                    continue
                state[key] = cut(
                    state[key], entry.geometry, entry.geometry.everything, held[self._control.rank]
                )
                state[key] = tree_map_only(Tensor, lambda t: t if t.ndim else t.clone(), state[key])
            if entry.index in self._mastered:
                self._loading[entry.param] = state[key]
        return {**packed, "state": state}

    def _upcast_after_load(self, _: Optimizer) -> None:
        # torch has rounded the state to the parameter's dtype, but it belongs to an fp32 master.
        while self._loading:
            param, saved = self._loading.popitem()
            loaded = self.optimizer.state[param]
            loaded.update(_upcast({key: saved[key] for key in saved if key != "step"}, param))

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def _entries_by_key(self, packed: dict[str, Any]) -> Iterator[tuple[Any, Entry]]:
        keys = [key for group in packed["param_groups"] for key in group["params"]]
        for key, param in zip(keys, parameters_of(self.optimizer), strict=True):
            if (entry := self._registry.by_id.get(id(param))) is not None:
                yield key, entry


def _upcast(state: Any, param: Tensor) -> Any:
    def upcast(tensor: Tensor) -> Tensor:
        return tensor.to(param.device, torch.float32) if tensor.is_floating_point() else tensor

    return {k: v if k == "step" else tree_map_only(Tensor, upcast, v) for k, v in state.items()}


def _require_fitting(state: dict[str, Any], entry: Entry, holders: int) -> None:
    for key, value in state.items():
        if (
            holders > 1
            and isinstance(value, Tensor)
            and value.numel() > 1
            and value.shape != entry.geometry.shape
        ):
            raise ValueError(
                f"The saved optimizer state '{key}' of '{entry.name}' has shape {list(value.shape)}, but the "
                f"parameter has {list(entry.geometry.shape)}. It comes from another model or optimizer."
            )
