"""An optimizer's state, sharded inside `optimizer.state` but whole in `state_dict` and `load_state_dict`."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves_with_path, tree_map_only, tree_map_with_path

from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.engine.interop import quantised_state, state_shards
from lightning_dp.engine.interop.optimizer_rules import BOUND_FIELDS
from lightning_dp.engine.interop.quantised_state import locate, pack, tensors_in, unpack
from lightning_dp.engine.interop.state_shards import OpenState, StateShard, WatchedState
from lightning_dp.engine.layout import Geometry, Holders, LocalShard
from lightning_dp.engine.offload import OffloadTarget
from lightning_dp.engine.redistribute import Move, ShardReader, cut, move_state
from lightning_dp.engine.registry import ParamEntry, Registry, parameters_of

# All optimizer states of each control plane. One from an earlier fit may still be asked for its state.
_states: "weakref.WeakKeyDictionary[ControlPlane, list[weakref.ref[OptimizerState]]]" = (
    weakref.WeakKeyDictionary()
)


class OptimizerState:
    """Tracks which ranks hold which part of one optimizer's state, and moves it with the layout.

    The engine uses the shards inside `opened()`. At other times `optimizer.state` is a `WatchedState`, whose
    tensors are *marked* on first access, so that user code's writes can be compared between the ranks.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        registry: Registry,
        control: ControlPlane,
        offload: OffloadTarget,
        read: ShardReader,
    ) -> None:
        self.optimizer = optimizer
        self.number = 0
        self.offload = offload
        self.holders: Mapping[int, Holders] = {}  # By parameter index. State without an entry is replicated.
        self.blocks = quantised_state.blocks_of(optimizer)
        self._units = None if self.blocks is None else self.blocks.units
        self._holder_rank = control.rank  # The rank in `holders` whose part this rank holds.
        self._mastered: set[int] = set()
        self._registry = registry
        self.control = control
        self._read = read
        self._wants_whole = True
        self._loading: dict[ParamEntry, Any] = {}
        self._is_loading_own_part = False
        # How long a read of the whole state waits for the other ranks. None means the group's timeout.
        self.patience: timedelta | None = None
        known = _states.setdefault(control, [])
        self._serial = len(known)
        known.append(weakref.ref(self))
        control.register(Op.READ_OPTIMIZER_STATE, partial(_handle_reads, known))
        self._is_marked = self._was_accessed = self._has_missed = False
        self._fingerprints: dict[int, Any] = {}  # By parameter index, the state as user code found it.
        self._written: set[int] = set()
        self._while_saving = ExitStack()
        self._hooks = []
        if hasattr(optimizer, "_optimizer_state_dict_post_hooks"):  # A wrapper may skip `Optimizer.__init__`.
            self._hooks = [
                optimizer.register_state_dict_pre_hook(self._before_state_dict),
                optimizer.register_state_dict_post_hook(self._after_state_dict, prepend=True),
                optimizer.register_load_state_dict_pre_hook(self._before_load),
                optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
            ]

    def move_to(self, holders: Mapping[int, Holders], mastered: set[int]) -> None:
        """Move the state to the holders of a new layout. All ranks must call it, after a negotiation."""
        if self.holders or mastered or any(held is not None for held in holders.values()):
            with self.opened():
                self._move_to(holders, mastered)

    def _move_to(self, holders: Mapping[int, Holders], mastered: set[int]) -> None:
        entries, old = self._registry.entries, self.holders
        state = getattr(self.optimizer, "state", {})
        newly_mastered = mastered - self._mastered
        self.holders = {index: held for index, held in holders.items() if held is not None}
        self._mastered = mastered
        moves = [
            Move(index, entries[index].geometry, old.get(index), self.holders.get(index), self._units)
            for index in sorted(old.keys() | self.holders.keys() | newly_mastered)
        ]

        def fetch(index: int) -> Any:
            return unpack(state.pop(entries[index].param, {}), entries[index].geometry.shape)

        for index, values in move_state(moves, fetch, self.control, self.offload.training_device):
            if values:
                state[entries[index].param] = self._placed(entries[index], values)

    def keep_part(self, holders: Mapping[int, Holders], holder_rank: int) -> None:
        """Cut whole state down to the part of `holder_rank`, of which this rank may be a replica."""
        with self.opened():
            self.holders, self._holder_rank = holders, holder_rank
            self._shard_assigned_tensors()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Within this context, `optimizer.state` holds this rank's shards as ordinary tensors."""
        state = getattr(self.optimizer, "state", None)
        if type(state) is OpenState:
            yield
            return
        if self.holders:
            self._shard_assigned_tensors()
        if type(state) is WatchedState:
            state.__class__ = OpenState  # type: ignore[assignment]
        try:
            yield
        finally:
            self._watch()

    def is_written(self) -> bool:
        """Whether user code here has changed the state since the last step, or asked for an absent shard."""
        if self._is_marked:
            with self.opened():  # Opening it detects assignments.
                pass
        return bool(self._written) or self._has_missed

    def compare_writes(self) -> None:
        """Raise unless all holders changed what any rank changed. All call it, after a negotiation."""
        was_absent = not (self._was_accessed or self._written)
        if not self._is_marked:
            self._note_access(())
        entries, written, self._written = self._registry.entries, self._written, set()
        indices = sorted(self.holders)
        anywhere = compress(indices, self.control.maximum([index in written for index in indices]))
        missed = (index for index in anywhere if index not in written and self._held(entries[index]))
        if any(self.control.maximum([was_absent, any(self._fingerprints.get(index) for index in missed)])):
            raise state_shards.changed_on_some_ranks()

    def forget_accesses(self) -> None:
        self._was_accessed = self._has_missed = False

    def _watch(self) -> None:
        state = getattr(self.optimizer, "state", None)
        if not self.holders:
            if isinstance(state, OpenState):
                self.optimizer.state = defaultdict(dict, state)
            return
        if not isinstance(state, OpenState):
            state = self.optimizer.state = OpenState(dict, state or {})
        state.on_access, state.empty_shard_of = self._note_access, self._empty_shard_of
        state.__class__ = WatchedState
        if self._is_marked:  # User code may still hold tensors that it took out earlier.
            self._mark()

    def _empty_shard_of(self, param: Any) -> Tensor | None:
        entry = self._registry.by_id.get(id(param))
        if entry is None or entry.index not in self.holders or self._held(entry):
            return None
        self._has_missed = True
        return self._marked(torch.empty(0, device=self.offload.device), entry)

    def _note_access(self, replaced: Sequence[Any] | None) -> None:
        self._was_accessed = True
        if replaced is None:
            self._written.update(self.holders)
        entries = (self._registry.by_id.get(id(param)) for param in replaced or ())
        self._written.update(entry.index for entry in entries if entry is not None)
        if not self._is_marked:
            self._is_marked = True
            self._mark()

    def _sharded_states(self) -> Iterator[tuple[ParamEntry, dict[str, Any]]]:
        for entry in (self._registry.entries[index] for index in self.holders):
            if (values := dict.get(self.optimizer.state, entry.param)) is not None:
                yield entry, values

    def _mark(self) -> None:
        self._fingerprints = {}
        for entry, values in self._sharded_states():
            self._fingerprints[entry.index] = _fingerprint(values)
            for path, leaf in tree_leaves_with_path(unpack(values)):
                if self._locate(entry, path, leaf) and leaf.ndim:
                    self._marked(leaf, entry)

    def _marked(self, shard: Tensor, entry: ParamEntry) -> Tensor:
        return state_shards.mark(
            shard, (entry.geometry, self._held(entry)), lambda: self._written.add(entry.index)
        )

    def _shard_assigned_tensors(self) -> None:
        """Cut the whole tensors that user code has assigned down to this rank's shards."""
        if not self._is_marked and type(self.optimizer.state) is WatchedState:
            return
        for entry, values in list(self._sharded_states()):
            geometry, held = entry.geometry, self._held(entry)
            if self._is_marked and _fingerprint(values) != self._fingerprints.get(entry.index, []):
                self._written.add(entry.index)
            if not held:
                dict.pop(self.optimizer.state, entry.param)
            for key, value in unpack(values, geometry.shape).items() if held else ():
                first = tensors_in({key: values[key]})[:1]  # Of torchao's tensors, it is the codes.
                is_assigned = any(type(tensor) is Tensor and tensor.ndim for *_, tensor in first)
                tree_map_only(StateShard, state_shards.unmark, value)
                if is_assigned:
                    shard = cut({key: value}, geometry, geometry.everything, held, self._units)
                    values[key] = self._placed(entry, shard)[key]

    def offload_new_state(self, indices: Iterable[int]) -> None:
        """Offload the state that the optimizer has just created."""
        if self.offload.swap is not None:
            for index in indices:
                values = self.optimizer.state.get(self._registry.entries[index].param, {})
                for fields, key, tensor in tensors_in(values):
                    fields[key] = self.offload.keep(tensor)

    def unshard(self) -> None:
        """Leave an ordinary optimizer behind. All ranks must call it."""
        if self.holders:
            self.control.negotiate(Op.SET_UP, self.number)
            self.move_to({}, self._mastered)
        for hook in self._hooks:
            hook.remove()

    def local_state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state dict with this rank's shards in it, without communication."""
        self._wants_whole = False
        try:
            return self.optimizer.state_dict()
        finally:
            self._wants_whole = True

    def handle_read(self, requests: list[Request]) -> dict[int, Any]:
        """Send the sharded state to the ranks that want it, and return what this rank gets."""
        readers = sorted(rank for each in requests if each.subject == self._serial for rank in each.ranks)
        entries = self._registry.entries
        moves = []
        for index, held in self.holders.items() if readers else ():
            geometry = entries[index].geometry
            moves.append(
                Move(index, geometry, held, dict.fromkeys(readers, geometry.everything), self._units)
            )

        def fetch(index: int) -> Any:
            values = unpack(self.optimizer.state.get(entries[index].param, {}), entries[index].geometry.shape)
            return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), values)

        with self.opened():
            return dict(move_state(moves, fetch, self.control, torch.device("cpu")))

    def fields_for_a_copy(self) -> dict[str, Any]:
        """Act as the optimizer's `__getstate__`, so that a pickle or a deep copy is an ordinary optimizer."""
        fields = dict(type(self.optimizer).__getstate__(self.optimizer))
        for name in BOUND_FIELDS[:3]:  # They are there if the class copies all its attributes.
            fields.pop(name, None)
        if self.holders:
            fields["state"] = self.whole_state()
        return fields

    def whole_state(self, device: torch.device | None = None) -> Any:
        """Return what `optimizer.state` would be unsharded, on `device` or else beside each parameter."""
        state, whole = defaultdict(dict, dict.items(self.optimizer.state)), self._read_whole()
        for entry in (self._registry.entries[index] for index in self.holders):
            state.pop(entry.param, None)
            if values := whole.get(entry.index):
                state[entry.param] = self._placed(entry, values, device or entry.param.device)
        return state

    def _read_whole(self) -> Any:
        usual, self.control.patience = self.control.patience, self.patience or self.control.patience
        try:
            requests = self.control.negotiate(Op.READ_OPTIMIZER_STATE, self._serial)
        except PeersLostError as error:
            raise PeersLostError(
                "The optimizer's state is sharded, and no other rank came to gather it. If none has failed, "
                "this rank alone is reading or copying it: do that on all ranks, or while the others wait in "
                "`trainer.strategy.barrier()`."
            ) from error
        finally:
            self.control.patience = usual
        return _handle_reads(_states[self.control], requests)[self._serial]

    def _before_state_dict(self, _: Optimizer) -> None:
        self._while_saving.enter_context(self.opened())

    def _after_state_dict(self, _: Optimizer, packed: dict[str, Any]) -> None:
        with self._while_saving:
            if self.holders:
                self._replace_shards(packed)

    def _replace_shards(self, packed: dict[str, Any]) -> None:
        whole = self._read_whole() if self._wants_whole else None
        state = packed["state"]
        for key, entry in self._entries_by_key(packed):
            values = state.pop(key, None)
            if entry.index in self.holders:
                values = self._as_shards(entry, values) if whole is None else pack(whole.get(entry.index))
            if values:
                state[key] = values

    def _as_shards(self, entry: ParamEntry, values: Any) -> Any:
        values = tree_map_only(Tensor, Tensor.detach, unpack(values, entry.geometry.shape))
        if self._held(entry) == entry.geometry.everything:
            return values

        def as_shard(path: Any, leaf: Any) -> Any:
            place = self._locate(entry, path, leaf)
            return LocalShard(*place, leaf) if place and leaf.shape == place[0].shape_of(place[1]) else leaf

        return tree_map_with_path(as_shard, values)

    def _locate(self, entry: ParamEntry, path: Any, leaf: Any) -> tuple[Geometry, range] | None:
        """Return the whole geometry and this rank's range of a leaf of the state, if it can be cut."""
        place = isinstance(leaf, Tensor) and locate(self._units, path, entry.geometry, self._held(entry))
        return (place[0], place[1][0]) if place else None

    def load_past_hooks(self, packed: dict[str, Any]) -> None:
        """Load into a class such as bitsandbytes', which loads as torch does but runs no hooks."""
        self.optimizer.load_state_dict(self._before_load(self.optimizer, packed))
        self._after_load(self.optimizer)

    def load_own_part(self, packed: dict[str, Any]) -> None:
        """Load into a class with its own `load_state_dict`, which must see only what this rank steps."""
        keyed = self._entries_by_key(packed) if self._has_same_groups(packed) else ()
        elsewhere = {key for key, entry in keyed if not self._held(entry)}
        own = {key: values for key, values in packed["state"].items() if key not in elsewhere}
        self._is_loading_own_part = True
        try:
            self.optimizer.load_state_dict({**packed, "state": quantised_state.cloned(own)})
        finally:
            self._is_loading_own_part = False
            self._watch()

    def _before_load(self, _: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        """Hide sharded and fp32 master state from torch, which would round it and move it to the device."""
        self._loading = {}
        if not self._has_same_groups(packed):
            return packed  # torch raises its own error next.
        state = dict(packed["state"])
        for key, entry in self._entries_by_key(packed):
            if key in state and (entry.index in self.holders or entry.index in self._mastered):
                self._loading[entry] = quantised_state.as_in_memory(unpack(state.pop(key)))
                if len(self.holders.get(entry.index) or ()) > 1:
                    tree_map_with_path(partial(self._require_fitting, entry), self._loading[entry])
        # The remaining tensors are cloned, since they may be mapped from a file, or not read yet.
        return {**packed, "state": quantised_state.cloned(state)}

    def _require_fitting(self, entry: ParamEntry, path: Any, leaf: Any) -> None:
        # A wrong shape of a nested tensor is an error only if the optimizer is known to cut that tensor.
        place = self._locate(entry, path, leaf) if len(path) == 1 or self.blocks is not None else None
        if place and leaf.numel() > 1 and leaf.shape != place[0].shape:
            raise ValueError(
                f"The saved optimizer state '{path[-1].key}' of '{entry.name}' has shape {list(leaf.shape)}, "
                f"but the parameter needs {list(place[0].shape)}. It comes from another model or optimizer."
            )

    def _after_load(self, _: Optimizer) -> None:
        for entry, saved in self._loading.items():
            if self._held(entry):
                own = tree_map_with_path(partial(self._read_own_part, entry), saved)
                self.optimizer.state[entry.param] = self._placed(entry, own)
        if self._loading:
            self._loading = {}
            self.optimizer.__setstate__(
                {"state": self.optimizer.state, "param_groups": self.optimizer.param_groups}
            )
        if not self._is_loading_own_part:
            self._watch()

    def _read_own_part(self, entry: ParamEntry, path: Any, leaf: Any) -> Any:
        # Quantised state is contiguous even if its parameter is not, and such a parameter is never cut.
        keeps_strides = self.blocks is not None and self._held(entry) == entry.geometry.everything
        if (place := self._locate(entry, path, leaf)) and leaf.shape == place[0].shape and not keeps_strides:
            return self._read(leaf, *place)
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    def _placed(
        self, entry: ParamEntry, values: dict[str, Any], whole_on: torch.device | None = None
    ) -> dict[str, Any]:
        """Return one parameter's unpacked state in the form, the dtype and the place that the step expects.

        It is this rank's part of the state, unless `whole_on` names the device for all of it.
        """
        is_shard = whole_on is None and entry.index in self.holders
        offload = self.offload if is_shard else OffloadTarget(whole_on or entry.param.device)
        dtype = torch.float32 if entry.index in self._mastered else entry.param.dtype
        library = quantised_state.library_of(self.optimizer)

        def place(key: str, tensor: Tensor) -> Tensor:
            if getattr(tensor, "is_paged", False):  # bitsandbytes' unified memory serves every device.
                return tensor
            has_fixed_dtype = library == "bitsandbytes" or (library is not None and tensor is not values[key])
            is_cast = tensor.is_floating_point() and dtype.is_floating_point and not has_fixed_dtype
            return offload.keep(tensor.to(dtype) if is_cast else tensor)

        placed = {
            key: value if key == "step" else tree_map_only(Tensor, partial(place, key), value)
            for key, value in values.items()
        }
        if isinstance(placed.get("step"), Tensor):
            placed["step"] = placed["step"].to(
                offload.device if self._counts_on_device() else "cpu", copy=True
            )
        return pack(placed, entry.geometry.shape_of(self._held(entry)) if is_shard else entry.geometry.shape)

    def _counts_on_device(self) -> bool:
        return any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)

    def _held(self, entry: ParamEntry) -> range:
        held = self.holders.get(entry.index)
        return entry.geometry.everything if held is None else held.get(self._holder_rank, range(0))

    def _has_same_groups(self, packed: dict[str, Any]) -> bool:
        saved, live = packed["param_groups"], self.optimizer.param_groups
        return [len(group["params"]) for group in saved] == [len(group["params"]) for group in live]

    def _entries_by_key(self, packed: dict[str, Any]) -> Iterator[tuple[Any, ParamEntry]]:
        keys = [key for group in packed["param_groups"] for key in group["params"]]
        for key, param in zip(keys, parameters_of(self.optimizer), strict=True):
            if (entry := self._registry.by_id.get(id(param))) is not None:
                yield key, entry


def _handle_reads(known: "list[weakref.ref[OptimizerState]]", requests: list[Request]) -> dict[int, Any]:
    """Run the requested state reads, and return what this rank gets, by the optimizer's serial number."""
    received = {}
    for serial in sorted({request.subject for request in requests}):
        if (state := known[serial]()) is None:
            raise RanksDisagreeError(
                f"Rank {requests[0].rank} is reading the sharded state of an optimizer that this rank no "
                "longer has."
            )
        received[serial] = state.handle_read(requests)
    return received


def _fingerprint(values: dict[str, Any]) -> list[Any]:
    """Summarise keys, numbers and tensor identities, to detect the changes that a `StateShard` cannot."""
    return [
        (key, id(value), value._version if isinstance(value, Tensor) and not value.ndim else None)
        for key, value in values.items()
    ]
