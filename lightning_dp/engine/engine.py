"""The `Engine`, which trains a module with DDP or ZeRO, and keeps its bucket layout up to date."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp.comm.control import ControlPlane, Op, Request
from lightning_dp.comm.messages import broadcast_tensors
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.all_gather import WeightGatherer
from lightning_dp.engine.bucket import Bucket, BucketKeyRules
from lightning_dp.engine.clipping import LocalGradients
from lightning_dp.engine.compression import Compression
from lightning_dp.engine.config import EngineConfig
from lightning_dp.engine.interop.lazy import LazyModules
from lightning_dp.engine.interop.param_data import assignments, check_assignments, forget_assignments
from lightning_dp.engine.interop.sparse import RenormedRows, tables_in
from lightning_dp.engine.interop.writes import warn_of_cut_off_views
from lightning_dp.engine.layout import BucketKey, TensorSpec, plan_buckets
from lightning_dp.engine.offload import OffloadTargets
from lightning_dp.engine.optimizer import ManagedOptimizer, ManagedOptimizers, mean_loss
from lightning_dp.engine.optimizer_state import OptimizerState
from lightning_dp.engine.redistribute import ShardReader
from lightning_dp.engine.reducer import ArrivalOrder, Reducer, cleared_differently, untraced
from lightning_dp.engine.registry import (
    BufferSync,
    ParamEntry,
    Registry,
    describe,
    ignored_ids,
    parameters_of,
    require_same,
)
from lightning_dp.engine.relayout import BucketStore
from lightning_dp.engine.weights import ResidentWeights
from lightning_dp.engine.zero3.module import assign_units, units_in
from lightning_dp.engine.zero3.units import Unsharder


class Engine:
    """Runs data-parallel training of one module on one rank. A strategy builds one for each `fit`.

    Parameters are grouped into flat buckets. Under ZeRO, each rank owns one shard of each. In one step:

    1. The strategy calls `before_batch`, which rebuilds the buckets if the trained parameters have changed.
    2. Forward is plain PyTorch, except that under ZeRO it waits for weights that are being all-gathered.
    3. In backward, autograd calls `_on_gradient` for each parameter. As soon as a bucket is complete, the
       `Reducer` launches its all-reduce (DDP) or its reduce-scatter, which averages one shard on each rank.
    4. Clipping and unscaling work on this rank's part of the averages, which `local_gradients` returns.
    5. `optimizer.step()` enters `ManagedOptimizer`, which calls `prepare_step` and then the user's own
       optimizer. Under ZeRO that optimizer sees only this rank's shards, so it creates state only for them.
    6. Under ZeRO-1 and ZeRO-2, `start_gathers` sends the stepped shards to all ranks, while the next forward
       begins. ZeRO-3 leaves the weights sharded, and its `Unsharder` gathers each block when it is used.

    Ranks may run different code, so they negotiate before they communicate: see Note [Negotiation].
    The *layout* says which parameter lies where. `_lay_out` is the one operation that changes it: at the
    start, after each optimizer's first backward, when parameters are added or unfrozen, and on a resume.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        config: EngineConfig,
        control: ControlPlane,
        transport: Transport,
        *,
        read_shard: ShardReader,
        offload: OffloadTargets,
        unsharder: Unsharder | None = None,
        find_blocks: Callable[[nn.Module], list[nn.Module]] = lambda _: [],
    ) -> None:
        """The module must be on the training device, with the same weights on all ranks.

        With no optimizers nothing is trained, and the engine only shards the weights, for evaluation.
        """
        self._module = module
        self._optimizers = list(optimizers)
        self._config = config
        self._is_zero = config.stage > 0
        self._unsharder, self._control, self._transport = unsharder, control, transport
        self._offload = offload
        self._find_blocks = find_blocks
        self._read_shard = read_shard
        self._registry = Registry(module)
        self._order = ArrivalOrder(control)
        self._is_learning_order = False
        self._rules = BucketKeyRules(module, config, transport.device, control)
        self.store = BucketStore(self._registry, control, transport, config, offload, read_shard, unsharder)
        self.compression = Compression(config.codec, config.stage, transport, read_shard)
        self._gatherer = WeightGatherer(transport, config.overlap) if self._is_zero else None
        self._reducer = Reducer(control, transport.compute_streams, config, self._learn_order)
        self.buffers = BufferSync(module, control, transport.device, config.sync_buffers)
        self._managed = ManagedOptimizers(self._manage)
        self._bucket_keys: dict[ParamEntry, BucketKey] = {}
        self._lazy = LazyModules(module, control, self._change_layout)
        self._renormed = RenormedRows(module, control, transport)
        self._has_renormed_tables = False
        # Under manual optimization, a rank may skip backward and still edit its gradients.
        self.is_manual = False
        self._materialised: set[int] = set()  # The ids of the lazy tensors that got values in this batch.
        self._frozen: list[Tensor] = []
        self._membership: object = None  # Which parameters each optimizer had at the last layout.
        self._per_rank: set[int] = set()  # The ids of the parameters of which each rank has its own.
        self._while_idle = ExitStack()  # It removes the hooks that call `_note_missing_gradient`.
        self._had_no_gradient: set[int] = set()
        self._already_shared = {id(param) for param in module.parameters()}  # These need no broadcast.
        control.register(Op.CHANGE_LAYOUT, self._change_layout)

    # What the training loop calls

    def refresh(self) -> None:
        """Rebuild the layout if user code has unfrozen parameters, or added groups or optimizers."""
        if self._membership != self._current_membership() or any(p.requires_grad for p in self._frozen):
            self._change_layout(self._control.negotiate(Op.CHANGE_LAYOUT))

    def before_batch(self, optimizers: Sequence[Optimizer]) -> None:
        """Follow changes to the parameters and optimizers, and sync the buffers, before each forward."""
        self._optimizers = list(optimizers)
        if self._materialised:
            self._materialised.clear()
            self._membership = None  # Force a new layout, since stage 3 can shard them now.
        self.refresh()
        self._reducer.hooks.defer()
        if self._gatherer is not None:
            self._gatherer.start_dry_run_once(self.store.buckets)
        if self.buffers.places:
            self.buffers.sync_if_due()
        self._while_idle.close()
        for entry in self._bucket_keys if self._control.idle else ():
            if (param := entry.param).requires_grad:
                self._while_idle.enter_context(
                    param.register_hook(partial(self._note_missing_gradient, param))
                )

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Wrap a backward. This is optional, but lets a rank that gets no gradient take part at once."""
        self._reducer.end()
        self._begin_backward()
        try:
            with nullcontext() if self._unsharder is None else self._unsharder.training():
                yield
        except Exception:
            self.note_failed_backward()
            raise
        self._reducer.end()

    def note_failed_backward(self) -> None:
        self._reducer.note_failure()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without communication, as far as the stage allows (see `Reducer.begin`)."""
        before, self._reducer.accumulating = self._reducer.accumulating, True
        try:
            yield
        finally:
            self._reducer.accumulating = before

    @property
    def is_accumulating(self) -> bool:
        """Whether this is inside `no_sync`."""
        return self._reducer.accumulating

    def local_gradients(self, optimizer: Optimizer | None = None) -> LocalGradients:
        """Return the averaged gradients of one optimizer, or of all parameters. All ranks must call it."""
        self._finish_gradients()
        self._control.negotiate(Op.USE_GRADIENTS)
        self.buffers.note_step()  # `prepare_step` does this too, but an fp16 overflow may skip the step.
        params = [e.param for e in self._registry.entries] if optimizer is None else parameters_of(optimizer)
        gradients = self.store.gradients.local(params, self._per_rank)
        gradients.may_clip = optimizer is None or not self.compression.hides_gradients(optimizer)
        return gradients

    def sync_and_verify(self, all_buffers: bool = False) -> None:
        """Sync buffers and verify writes before validation or the end of a fit. All ranks must call it."""
        if self._unsharder is not None:
            self._unsharder.commit_edits()
        self._control.negotiate(Op.SYNC_BUFFERS)
        self._control.consistency.check(self._control)
        self._renormed.share()
        self.buffers.is_due |= all_buffers
        self.buffers.sync_if_due()

    def before_saving(self) -> None:
        """Verify writes and sync buffers for a checkpoint. All ranks must call it, after a negotiation."""
        self._control.consistency.check(self._control)
        self.buffers.sync_for_saving()

    def finish_gathers(self) -> None:
        """Wait for all weight gathers and remove all guards, so that parameters are ordinary tensors."""
        if self._gatherer is not None:
            self._gatherer.end_dry_run()
            self._gatherer.wait_all()

    def unshard_optimizers(self) -> None:
        """Gather the optimizers' sharded state on every rank. All ranks must call it, after `close`."""
        self._managed.follow([])

    def close(self, peers_are_alive: bool) -> None:
        """Remove the hooks and buckets. This starts no collective, since other ranks may be gone."""
        self._while_idle.close()
        self._reducer.forget_failure()
        forget_assignments()
        if peers_are_alive:
            self._wait_for_gathers()
            if self._unsharder is not None:
                self._unsharder.flush()
        if self._gatherer is not None:
            self._gatherer.close()
        if self._unsharder is not None:
            self._unsharder.free_buffers()
        self._offload.start_new_files()
        self._reducer.hooks.close()
        self._lazy.close()
        self._renormed.close()
        self._managed.retire()
        self._reducer.use([])
        self.store.close()
        self.compression.close()
        self._control.held_reductions = None
        for op in (Op.CHANGE_LAYOUT, Op.BACKWARD, Op.READ_GRADIENTS):
            self._control.unregister(op)

    # What a step calls

    def prepare_step(self, state: OptimizerState) -> None:
        """Make the gradients final, and check that all ranks are about to take the same step."""
        is_state_written = self._is_zero and state.is_written()
        self._finish_gradients()
        if self._unsharder is not None:
            self._unsharder.commit_edits()
        was_state_written = self._negotiate_step(state.number, is_state_written)
        if self.buffers.places:
            self.buffers.note_step()
        if self._has_renormed_tables:
            self._renormed.share()
        if self._is_zero:
            self._prepare_shards(state, was_state_written)
        # A rank that skipped backward had no gradients to clip or edit, so it copies another rank's.
        for bucket in self._buckets_of(state.number) if self.is_manual else ():
            if (source := self._reducer.reference_rank(bucket)) is not None:
                self.store.gradients.take_edits_from(source, bucket)
        if self._is_zero:
            self._expect_equal_writes(self._buckets_of(state.number))
        if assignments:  # This runs under DDP too, since an earlier sharded fit may have noted some.
            check_assignments()

    def _negotiate_step(self, number: int, is_state_written: bool) -> bool:
        """Raise if ranks have cleared different gradients. Return whether any wrote to optimizer state."""
        # Bit 0 is the flag and the rest is the digest. With several requests, the ranks differ in one.
        detail = self._digest_cleared(number) & ~1 | is_state_written
        requests = self._control.negotiate(Op.OPTIMIZER_STEP, number, detail)
        if len(requests) > 1:
            digest = self._digest_cleared(number)  # Negotiating may have run a reduction on this rank.
            if self._control.maximum([digest, ~digest]) != [digest, ~digest]:
                raise cleared_differently(self._control)
        return any(request.detail & 1 for request in requests)

    def _buckets_of(self, number: int) -> list[Bucket]:
        return [bucket for bucket in self.store.buckets if number in bucket.plan.bucket_key.optimizers]

    def _digest_cleared(self, number: int) -> int:
        """Return a digest of which of an optimizer's averaged gradients user code has dropped or zeroed."""
        if self._is_zero:
            self.store.gradients.apply_zeroing()
        seen = filter(self._is_seen_by_all, self._buckets_of(number))
        return hash(tuple(bucket.gradients.digest_cleared() for bucket in seen))

    def _is_seen_by_all(self, bucket: Bucket) -> bool:
        """Whether user code on every rank has had a chance to edit the bucket's averaged gradients."""
        return not self.is_manual or self._reducer.reference_rank(bucket) is None

    def average_loss(self, loss: Any) -> Any:
        """Average a closure's loss, so that a line search decides the same on all ranks."""
        mean = mean_loss(loss, self._transport)
        return mean if isinstance(loss, Tensor) else loss if loss is None else mean.item()

    # What ZeRO adds to a step

    def _prepare_shards(self, state: OptimizerState, was_state_written: bool) -> None:
        """Bring this rank's shards of weights and gradients up to date, since the optimizer reads them."""
        if was_state_written:
            state.compare_writes()
        state.forget_accesses()
        self.finish_gathers()
        if self._unsharder is not None:
            self._unsharder.flush()
        self._control.consistency.count_step(self._control)
        self.store.gradients.apply_zeroing()

    def _expect_equal_writes(self, buckets: list[Bucket]) -> None:
        """Queue checks that user code wrote the same on all ranks, or the shards would mix their values."""
        for bucket in buckets:
            if bucket.plan.sharded and isinstance(weights := bucket.weights, ResidentWeights):
                weights.update_shard()
                if self._control.world_size > 1:
                    self._control.consistency.expect_equal_buffer(weights.full, weights.error_message)
        self.store.gradients.expect_equal_edits(buckets)

    def start_gathers(self, buckets: Sequence[Bucket]) -> None:
        """Start to all-gather the weights of buckets whose shards every rank has just stepped."""
        if self._gatherer is not None:
            for bucket in buckets:
                self._gatherer.start(bucket)

    def finish_step(self) -> None:
        """Make sure that whatever reads a parameter next gets its stepped values."""
        if self._gatherer is not None:
            self._gatherer.wait_unguarded()
        if self._unsharder is not None:
            self._unsharder.regather()

    def _wait_for_gathers(self) -> None:
        if self._gatherer is not None:
            self._gatherer.wait_all()

    # What checkpoints call

    def local_extras(self) -> dict[str, Any]:
        """Return what an exact resume needs besides weights and optimizer state."""
        extras = {"arrival_order": self._order.state_dict(), "masters": self.store.masters()}
        return extras | self.compression.local_extras()

    def load_extras(self, extras: Mapping[str, Any]) -> None:
        self.refresh()
        if "arrival_order" in extras:  # The same buckets give the same order of sums, and so the same bits.
            self._control.negotiate(Op.SET_UP)
            self._order.load_state_dict(extras["arrival_order"])
            self._lay_out()
        masters = extras.get("masters", {})
        by_id = {id(entry.param): masters[entry.name] for entry in self._bucket_keys if entry.name in masters}
        self.store.load_masters(by_id)
        self.compression.load_extras(extras)

    # Gradients

    @torch.compiler.disable
    def _begin_backward(self) -> None:
        self.refresh()
        self._wait_for_gathers()
        self._reducer.begin()

    @untraced
    def _on_gradient(self, param: Tensor) -> None:
        """Each parameter's post-accumulate hook. It also notices a plain `loss.backward()`."""
        if self._gatherer is not None and self._gatherer.dry_run_params:
            self._gatherer.check_dry_run(param)
        if not self._reducer.in_backward:
            self._begin_backward()
        if self._had_no_gradient and id(param) in self._had_no_gradient:
            self._had_no_gradient.discard(id(param))
            param.grad = None
        self._reducer.on_gradient(param)

    def _note_missing_gradient(self, param: Tensor, _: Tensor) -> None:
        """Keep a missing gradient None on an idle rank, which steps without a batch of its own."""
        if param.grad is None and self._control.idle:
            self._had_no_gradient.add(id(param))
            self._while_idle.callback(self._had_no_gradient.clear)

    def _finish_gradients(self) -> None:
        self._reducer.end()
        self.refresh()
        self._reducer.reduce_pending()

    # Layout

    def _current_membership(self) -> object:
        return [(id(optimizer), list(map(id, parameters_of(optimizer)))) for optimizer in self._optimizers]

    def _change_layout(self, requests: list[Request]) -> None:
        """Find the current parameters, give each a bucket key, and lay them out. It runs on all ranks."""
        for tensor in self._lazy.share(requests):
            self._membership = None  # They get their buckets at the `refresh` before backward.
            self._materialised.add(id(tensor))
            if isinstance(tensor, nn.Parameter):
                self._reducer.hooks.watch(tensor, self._on_gradient)
        if all(request.subject for request in requests):  # All requests were about lazy modules.
            return
        self.finish_gathers()
        self._register_parameters(self._registry.discover(self._optimizers))
        entries = self._registry.entries
        self.buffers.discover()
        self._per_rank = ignored_ids(self._module) & set(map(id, self._module.parameters()))
        if self._optimizers:
            self._lazy.discover()
            self._renormed.discover()
            self._has_renormed_tables |= any(t.max_norm is not None for t in tables_in(self._module))
            trainable = self._control.maximum([e.trainable or e.param.requires_grad for e in entries])
            for entry, is_trainable in zip(entries, trainable, strict=True):
                entry.trainable = bool(is_trainable)
            self._frozen = [entry.param for entry in entries if not entry.trainable]
        self._managed.follow(self._optimizers)
        units = assign_units(self._module, self._find_blocks(self._module)) if self._config.stage == 3 else {}
        is_new = self._control.maximum([id(entry.param) in self._materialised for entry in entries])
        for entry in compress(entries, is_new):  # This batch's graph holds them, so they stay unsharded.
            units.pop(id(entry.param), None)
        self._bucket_keys = self._rules.assign(entries, self._optimizers, units)
        self._membership = self._current_membership()
        self._lay_out(is_asked_by_all=self._control.is_from_all([r for r in requests if not r.subject]))

    def _register_parameters(self, new: list[ParamEntry]) -> None:
        """Check that the ranks agree on parameters and optimizers, then broadcast and hook the new ones."""
        names = {key: entry.name for key, entry in self._registry.by_id.items()}
        descriptions = [describe(entry.name, entry.param) for entry in new]
        for number, optimizer in enumerate(self._optimizers):
            for position, group in enumerate(optimizer.param_groups):
                place = f"group {position} of optimizer {number} ({type(optimizer).__name__})"
                descriptions += [f"'{names[id(p)]}' in {place}" for p in group["params"] if id(p) in names]
        require_same(self._control, "parameters or optimizers", descriptions)
        unshared = [entry.param for entry in new if id(entry.param) not in self._already_shared]
        self._already_shared.clear()
        broadcast_tensors(unshared, self._control.device_group, self._transport.device)
        for entry in new if self._optimizers else ():
            self._reducer.hooks.watch(entry.param, self._on_gradient)

    def _manage(self, optimizer: Optimizer) -> ManagedOptimizer:
        offload, is_repeatable = self._offload.optimizer, partial(self._rules.can_repeat_step, optimizer)
        state = OptimizerState(optimizer, self._registry, self._control, offload, self._read_shard)
        return ManagedOptimizer(state, self, self._config.bucket_cap_bytes, is_repeatable)

    def _learn_order(self, arrivals: list[int]) -> None:
        """After a first backward, rebuild the buckets in the order in which its gradients arrived."""
        if self._is_learning_order and self._order.learn(arrivals, self._registry.entries, self._bucket_keys):
            self._is_learning_order = bool(self._order.unsettled(self._bucket_keys))
            self._wait_for_gathers()
            # Moving the weights would cut off views that user code holds, so the old layout stays then.
            if not any(self._control.maximum([self.store.is_aliased()])):
                self._lay_out()

    def _has_views(self) -> bool:
        """Whether user code holds a view of any weight, also of one sharded before the first layout."""
        sharded = (weights for unit in units_in(self._module) for weights in unit.buckets)
        return self.store.is_aliased() or any(weights.is_aliased() for weights in sharded)

    def _check_averages(self, is_asked_by_all: bool) -> set[int]:
        """Compare edits to averaged gradients, which a move would mix. Return the averages' indices."""
        equal, unequal = self.store.gradients.compare_averages(self.store.buckets)
        # A rank that only takes part in another's request may not have reached its `zero_grad` yet.
        if is_asked_by_all and any(map(self._is_seen_by_all, unequal)):
            raise cleared_differently(self._control)
        self.store.gradients.expect_equal_edits(equal)
        return {view.index for bucket in equal for view in bucket.param_views if bucket.gradients.has(view)}

    @torch.no_grad()
    def _lay_out(self, is_asked_by_all: bool = False) -> None:
        """Plan the buckets and, if the plans are new, move weights, gradients and optimizer state there."""
        self._is_learning_order = bool(self._order.unsettled(self._bucket_keys))
        entries = self._order.sort(self._bucket_keys)
        specs = [TensorSpec(e.index, len(e.geometry.everything), self._bucket_keys[e]) for e in entries]
        cap_bytes = self._config.cap_for(specs, self._transport.device)
        plans = plan_buckets(specs, self._control.world_size, cap_bytes)
        if plans != self.store.plans:
            self.finish_gathers()
            if self._has_views() and not self._materialised:  # A lazy module's views are the graph's own.
                warn_of_cut_off_views("The trained parameters have changed, so the weights move in memory.")
            averaged = self._check_averages(is_asked_by_all)
            self._reducer.use([])
            self._managed.drop_buckets()
            self.store.move_to(plans, averaged)
        self.compression.use(self.store.buckets, self._optimizers)
        self._reducer.use(self.store.buckets)
        self._managed.move_to(self.store.buckets)
