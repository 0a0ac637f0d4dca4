"""The engine ties a module and its optimizers to a layout, and keeps that layout up to date."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_dp.comm.broadcast import broadcast_tensors
from lightning_dp.comm.control import ControlPlane, Intent, Request
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.arrival import ArrivalOrder
from lightning_dp.engine.buffers import BufferSync
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.gatherer import Gatherer
from lightning_dp.engine.guard import is_guarded
from lightning_dp.engine.layout import BucketPlan, Family, Split, TensorSpec, plan_buckets
from lightning_dp.engine.local_gradients import LocalGradients
from lightning_dp.engine.optimizer_rules import choose_split
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.reducer import Reducer
from lightning_dp.engine.registry import Entry, Registry, describe, parameters_of, require_same
from lightning_dp.engine.step import Stepper
from lightning_dp.engine.store import Store


class Engine:
    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        config: EngineConfig,
        control: ControlPlane,
        transport: Transport,
    ) -> None:
        """The module must be on the transport's device, with the same weights on all ranks."""
        self.config = config
        self._control = control
        self._transport = transport
        self._registry = Registry(module)
        self._order = ArrivalOrder(control)
        self.store = Store(self._registry, control, transport, config)
        self.gatherer = Gatherer(transport, config.overlap)
        self._reducer = Reducer(control, config, self._learn_order)
        self._buffers = BufferSync(module, control, transport.device, config.sync_buffers)
        self._optimizers = list(optimizers)
        self._steppers: dict[int, Stepper] = {}
        self._splits: dict[Stepper, Split] = {}
        self._families: dict[Entry, Family] = {}
        self._hooks: list[RemovableHandle] = []
        self._frozen: list[Tensor] = []
        self._membership: object = None
        self._new_parameters_agree = {id(param) for param in module.parameters()}
        self._rehearsed = False
        control.services[Intent.CHANGE_LAYOUT] = self._change_layout
        control.services[Intent.READ_OPTIMIZER_STATE] = self._serve_optimizer_state

    def refresh(self) -> None:
        """Follow what user code has changed: unfrozen parameters, new groups, new optimizers."""
        if self._membership != self._current_membership() or any(p.requires_grad for p in self._frozen):
            self._change_layout(self._control.meet(Intent.CHANGE_LAYOUT))

    def before_batch(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        self.refresh()
        if not self._rehearsed:
            self._rehearsed = True
            self.gatherer.rehearse(self.store.buckets)

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Optional around a backward: with it, a rank whose graph reaches no parameter takes part at once."""
        self._reducer.end()
        self._begin_backward()
        yield
        self._reducer.end()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._reducer.accumulating = self._reducer.accumulating, True
        try:
            yield
        finally:
            self._reducer.accumulating = before

    def local_gradients(self, optimizer: Optimizer | None = None) -> LocalGradients:
        """The averaged gradients of one optimizer's parameters, or of all. All ranks must call it."""
        self._finish_gradients()
        self._control.meet(Intent.USE_GRADIENTS)
        params = [e.param for e in self._registry.entries] if optimizer is None else parameters_of(optimizer)
        return self.store.local_gradients(params)

    def prepare_step(self, number: int) -> None:
        self._finish_gradients()
        self._buffers.meet_and_sync(Intent.OPTIMIZER_STEP, number)
        self.gatherer.end_rehearsal()
        self.gatherer.wait_all()
        self.store.apply_zeroing()

    def average_loss(self, loss: Any) -> Any:
        """An optimizer that looks at the loss, as in a line search, must decide alike on all ranks."""
        local = 0.0 if loss is None else loss
        mean = self._transport.collect(torch.as_tensor(local).detach().sum().double()).mean()
        return mean.to(loss) if isinstance(loss, Tensor) else loss if loss is None else mean.item()

    def sync_buffers(self) -> None:
        self._buffers.meet_and_sync(Intent.SYNC_BUFFERS)

    def optimizer_state_dict(self, optimizer: Optimizer) -> dict[str, Any]:
        """The unsharded optimizer's state dict, complete on rank 0 only. All ranks must call it."""
        stepper = self._steppers.get(id(optimizer))
        if stepper is None:
            return optimizer.state_dict()
        with stepper.state.only_to_rank_zero():
            return optimizer.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """What an exact resume needs beyond weights and optimizer state, complete on rank 0 only."""
        return {"arrival_order": self._order.state_dict(), "masters": self.store.whole_masters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # With the same buckets, sums run in the same order and round alike.
        self._control.meet(Intent.SET_UP)
        self._order.load_state_dict(state["arrival_order"])
        self._lay_out(self._plan())
        masters = state["masters"]
        self.store.load_masters({id(e.param): masters[e.name] for e in self._families if e.name in masters})

    def close(self, peers_are_alive: bool) -> None:
        """Hand the model back. There is no collective in here, since other ranks may be gone."""
        if peers_are_alive:
            self.gatherer.wait_all()
        self.gatherer.close()
        while self._hooks:
            self._hooks.pop().remove()
        for stepper in self._steppers.values():
            stepper.retire()
        self._reducer.use([])
        self.store.close()
        for intent in (Intent.CHANGE_LAYOUT, Intent.BACKWARD, Intent.READ_GRADIENTS):
            self._control.services.pop(intent, None)

    def _begin_backward(self) -> None:
        self.refresh()
        self.gatherer.wait_all()
        self._reducer.begin()

    @torch.compiler.disable
    def _on_gradient(self, param: Tensor) -> None:
        if is_guarded(param):
            self.gatherer.stop_overlapping()
        if not self._reducer.in_backward:
            self._begin_backward()
        self._reducer.on_gradient(param)

    def _finish_gradients(self) -> None:
        self._reducer.end()
        self.refresh()
        self._reducer.flush()

    def _current_membership(self) -> object:
        return [(id(o), list(map(id, parameters_of(o)))) for o in self._optimizers]

    def _change_layout(self, _: list[Request]) -> None:
        self.gatherer.end_rehearsal()
        self.gatherer.wait_all()
        self._admit(self._registry.discover(self._optimizers))
        self._buffers.discover()
        entries = self._registry.entries
        trainable = self._control.maximum([e.trainable or e.param.requires_grad for e in entries])
        for entry, is_trainable in zip(entries, trainable, strict=True):
            entry.trainable = bool(is_trainable)
        self._frozen = [entry.param for entry in entries if not entry.trainable]
        self._adopt_optimizers()
        self._membership = self._current_membership()
        self._lay_out(self._plan())

    def _admit(self, new: list[Entry]) -> None:
        """Check that the ranks agree on parameters and optimizers, and start to watch new parameters."""
        known = self._registry.by_id
        descriptions = [describe(entry.name, entry.param) for entry in new]
        for number, optimizer in enumerate(self._optimizers):
            for position, group in enumerate(optimizer.param_groups):
                place = f"group {position} of optimizer {number} ({type(optimizer).__name__})"
                descriptions += [
                    f"'{known[id(p)].name}' in {place}" for p in group["params"] if id(p) in known
                ]
        require_same(self._control, "parameters or optimizers", descriptions)
        unsynced = [entry.param for entry in new if id(entry.param) not in self._new_parameters_agree]
        self._new_parameters_agree.clear()
        assert dist.group.WORLD is not None
        broadcast_tensors(unsynced, dist.group.WORLD, self._transport.device)
        for param in (entry.param for entry in new if not entry.param.is_inference()):
            # Frozen ones too, since a plain `backward()` is the first sign that they have thawed.
            required = param.requires_grad
            self._hooks.append(param.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient))
            param.requires_grad_(required)

    def _adopt_optimizers(self) -> None:
        current = {id(optimizer) for optimizer in self._optimizers}
        for key in [key for key in self._steppers if key not in current]:
            self._steppers.pop(key).release()
        users: dict[int, list[Stepper]] = {}
        for number, optimizer in enumerate(self._optimizers):
            if id(optimizer) not in self._steppers:
                Stepper.release_previous(optimizer)
                state = OptimizerState(optimizer, number, self._registry, self._control)
                self._steppers[id(optimizer)] = Stepper(state, self, self.config.bucket_cap_bytes)
            stepper = self._steppers[id(optimizer)]
            stepper.state.number = number
            for key in dict.fromkeys(map(id, parameters_of(optimizer))):
                users.setdefault(key, []).append(stepper)
        self._families = {
            entry: self._family(entry, users.get(id(entry.param), []))
            for entry in self._registry.entries
            if entry.trainable
        }

    def _family(self, entry: Entry, steppers: list[Stepper]) -> Family:
        movable = entry.movable and entry.param.device == self._transport.device
        split = Split.REPLICATED
        if self.config.stage > 0 and len(steppers) == 1 and movable:
            if steppers[0] not in self._splits:
                self._splits[steppers[0]] = choose_split(
                    steppers[0].optimizer, self.config.optimizer_sharding
                )
            split = self._splits[steppers[0]]
        return Family(entry.param.dtype, split, tuple(stepper.state.number for stepper in steppers), movable)

    def _plan(self) -> list[BucketPlan]:
        specs = [
            TensorSpec(entry.index, len(entry.geometry.everything), self._families[entry])
            for entry in self._order.sort(self._families)
        ]
        return plan_buckets(specs, self._control.world_size, self.config.bucket_cap_bytes)

    def _learn_order(self, arrivals: list[int]) -> None:
        if self._order.learn(arrivals, self._registry.entries, self._families):
            self.gatherer.wait_all()
            # Moving the weights would cut off the views that user code holds. Keep the order, then.
            if not any(self._control.maximum([self.store.is_aliased()])):
                self._lay_out(self._plan())

    @torch.no_grad()
    def _lay_out(self, plans: list[BucketPlan]) -> None:
        """The one operation that moves weights, gradients and optimizer state to another layout."""
        if plans != [bucket.plan for bucket in self.store.buckets]:
            self.gatherer.wait_all()
            self._reducer.use([])
            for stepper in self._steppers.values():
                stepper.use([])
            self.store.move_to(plans)
        self._reducer.use(self.store.buckets)
        for stepper in self._steppers.values():
            own = [b for b in self.store.buckets if stepper.state.number in b.plan.family.optimizers]
            stepper.use(own)
            holders = {s.index: bucket.plan.holders(s.position) for bucket in own for s in bucket.slots}
            mastered = {s.index for b in own if b.weights and b.weights.master is not None for s in b.slots}
            stepper.state.move_to(holders, mastered, self._transport.device)

    def _serve_optimizer_state(self, requests: list[Request]) -> dict[int, Any]:
        received = {}
        for stepper in self._steppers.values():
            received.update(stepper.state.serve_read(requests))
        return received
