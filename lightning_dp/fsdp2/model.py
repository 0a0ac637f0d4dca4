"""A sharded model at run time. Every call enters through one root, which gathers what no block owns."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dp._compat.patches import override_on
from lightning_dp.comm.buffer_pool import BufferPool
from lightning_dp.comm.control import ControlPlane, Request
from lightning_dp.comm.errors import PeersLostError, RanksDisagreeError
from lightning_dp.comm.transport import Transport
from lightning_dp.engine.interop.absent import is_absent
from lightning_dp.engine.interop.failed_backward import FailedBackward, failed_on_some_ranks
from lightning_dp.engine.interop.module_copies import modules_of, refuse_if_exporting, refuse_scripting
from lightning_dp.engine.reducer import cleared_differently
from lightning_dp.fsdp2.collectives import CollectiveOrder, TransportAllGather, UnitOp
from lightning_dp.fsdp2.distributed_values import MeshContext
from lightning_dp.fsdp2.reduce_scatter import GradientScatter
from lightning_dp.fsdp2.reduction import ReplicatedParameters, priority_of
from lightning_dp.fsdp2.shard import Shard, part_as_shard
from lightning_dp.fsdp2.state import WholeModule
from lightning_dp.fsdp2.unit import WEIGHTS_PER_UNIT, FSDPUnit, submodules
from lightning_dp.model.after_run import PART_OF

_T = TypeVar("_T")
_ATTRIBUTE = "_lightning_dp_sharded"


class Root(nn.Module):
    """The root of `fully_shard`, outside the user's module, whose class and `forward` it leaves alone."""

    def __init__(self, model: nn.Module, tied: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.model = model
        self.tied = nn.ParameterList(tied)  # `fully_shard` does not look for parameters inside blocks.

    def forward(self, function: Callable[[], _T]) -> _T:
        return function()


class ShardedModel:
    """Runs the steps of a model that `shard_model` has sharded, and owns its units.

    The strategy calls `connect` before a run, and passes each step and each backward through it. It is stored
    on the model, which stays sharded for later calls and later Trainers.
    """

    def __init__(
        self,
        model: nn.Module,
        units: list[FSDPUnit],
        plain: list[nn.Parameter],
        per_rank: set[int],
        context: MeshContext,
    ) -> None:
        """`plain` are the parameters that stay whole."""
        self.context = context
        self.settings = context.settings
        self.blocks: list[nn.Module] = [unit.module for unit in units[1:]]
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._local = [param for param in plain if id(param) in per_rank]
        self.per_rank = set(map(id, self._local))
        """The ids of the parameters whose values differ from rank to rank."""
        self._failure: FailedBackward | None = None
        self._model = model
        self._units = units
        self._root = units[0]
        self._replicated = ReplicatedParameters(context, self._reduce_when_backward_ends)
        self._replicated.add(param for param in plain if id(param) not in per_rank)
        self._scratch = BufferPool()
        self._in_training_step = self._in_own_backward = False
        self._awaited_backward = -1
        self._root.start_root(self._after_any_backward)
        self._scatter = GradientScatter(context, self._root.streams, self._scratch)
        names = {id(param): name for name, param in model.named_parameters()}
        for unit in units:
            unit.start(names, self._scatter)
            unit.on_stray_gradient = self._reduce_when_backward_ends
        self._reducers = [unit.reduction for unit in units if unit.reduction is not None]
        self._scratch.expect(sum(weight.shard.nbytes for weight in unit.weights) for unit in units)
        vars(model)[_ATTRIBUTE] = self
        for module in modules_of(model):
            if module is model or next(module.parameters(), None) is not None:
                vars(module)[PART_OF] = self
                refuse_scripting(module)
        inside = {module for block in self.blocks for module in block.modules()} - set(self.blocks)
        for module in model.modules():
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            if module not in inside and not is_scripted and next(module.parameters(), None) is not None:
                vars(module)["_call_impl"] = partial(self._call_module, module._call_impl)

    @staticmethod
    def of(model: nn.Module) -> "ShardedModel | None":
        return vars(model).get(_ATTRIBUTE)

    def connect(self, control: ControlPlane, transport: Transport, everyone: Transport) -> None:
        """Attach the model to a run. `transport` spans the ranks of one replica, and `everyone` all ranks."""
        ordering = CollectiveOrder(control)
        # Gradients refer to the handlers from C++, where the garbage collector would not see a cycle.
        model = weakref.proxy(self)
        ordering.handlers = {
            UnitOp.GATHER: lambda number, _: model._units[number].handle_gather(),
            UnitOp.REDUCE: lambda *args: model._handle_reduction(*args),
            UnitOp.KEEP_EDITS: lambda *args: model._handle_edits(*args),
            UnitOp.AVERAGE_REPLICATED: lambda _, requests: model._replicated.handle(requests),
            UnitOp.FINISH_BACKWARD: lambda _, requests: model._handle_end_of_backward(requests),
        }
        self.context.connect(ordering, transport, everyone)
        all_gather = TransportAllGather(transport, self._scratch)
        for unit in self._units:
            unit.module.set_custom_all_gather(all_gather)

    def training_step(self, step: Callable[[], _T], automatic: bool) -> _T:
        self._in_training_step = True
        self.context.ordering.control.finish_deferred()
        self.context.ordering.control.schedule.begin("train")
        try:
            # A manual step also clips and steps, for which the modules must hold their shards.
            return self._enter(step) if automatic else step()
        finally:
            self._in_training_step = False

    def evaluation_step(self, step: Callable[[], _T]) -> _T:
        self.context.ordering.control.finish_deferred()
        schedule = self.context.ordering.control.schedule
        schedule.begin("evaluate")
        try:
            output = self._enter(step)
            schedule.begin(None)
            return output
        finally:
            self.reshard()
            self._clean_up()

    def backward(self, run: Callable[[], object], is_users: bool) -> None:
        """Return once no rank has gradients left to reduce, with the shards back on the modules.

        `is_users` says that `run` is user code, which may do more than call autograd once.
        """
        self.context.ordering.control.finish_deferred()
        is_observed = is_users or any(reducer.has_hooks() for reducer in self._reducers)
        self._in_own_backward, self.context.may_agree_on_reductions = True, not is_observed
        try:
            run()
        except Exception as error:
            if not isinstance(error, PeersLostError | RanksDisagreeError):
                self.note_failed_backward()
            raise
        finally:
            self._in_own_backward = self.context.may_agree_on_reductions = False
        self._finish_backward(has_failed=False)

    # A pipeline runs many forwards and backwards, between which no rank could take part in a gather.

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Keep all units gathered. Call the model through `run_gathered` inside."""
        self.context.ordering.control.finish_deferred()
        with _outside_inference_mode():
            for unit in self._units:
                unit.module.set_reshard_after_backward(False, recurse=False)
                unit.module.unshard()
        try:
            yield
        finally:
            self.reshard()
            self._clean_up()

    def run_gathered(self, function: Callable[[], _T]) -> _T:
        return self._enter(function)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Like `gathered`, and reduce the gradients of all backwards inside once, at the end."""
        with self.gathered(), ExitStack() as undo:
            override_on(self.context, "holds_back_gradients", True, undo)
            yield
            self.unreduced_gradients()
        self._finish_backward(has_failed=False)

    def unreduced_gradients(self) -> list[Tensor]:
        held = [gradient for reducer in self._reducers for gradient in reducer.hold()]
        return held + [p.grad for p in (*self._replicated.params, *self._local) if p.grad is not None]

    def weights_in_use(self) -> list[Tensor]:
        """Return the leaves that autograd gives gradients to, while the units are gathered."""
        wholes = (weight.whole for unit in self._units for weight in unit.weights)
        plain = (param for param in (*self._replicated.params, *self._local) if not is_absent(param))
        return [weight for weight in (*wholes, *plain) if weight.requires_grad]

    def give_zero_gradient(self, param: Tensor) -> None:
        zeros = torch.zeros((), dtype=param.dtype, device=self.settings.device).expand(param.shape)
        param.grad = part_as_shard(zeros, param, is_gradient=True) if type(param) is Shard else zeros.clone()

    def note_failed_backward(self) -> None:
        """Wind up a backward that has raised, without communicating. `FailedBackward` finishes it later."""
        if self._root.is_in_backward:
            self.context.holds_back_gradients = True
            try:
                self._root.end_backward()
            finally:
                self.context.holds_back_gradients = False
            finish = partial(self._finish_backward, has_failed=True)
            self._failure = FailedBackward(self.parameters(), finish, self.context.ordering.control)

    def forget_failure(self) -> None:
        if self._failure is not None:
            self._failure.abandon()
            self._failure = None

    def _finish_backward(self, has_failed: bool) -> None:
        self.reshard()
        self._reduce_leftovers()
        self.context.ordering.control.schedule.finish_agreed_ops()
        outcome = has_failed + 2 * any(reducer.has_stood_in for reducer in self._reducers)
        self._handle_end_of_backward(self.context.ordering.negotiate(UnitOp.FINISH_BACKWARD, detail=outcome))

    def _handle_end_of_backward(self, requests: list[Request]) -> None:
        control, digest = self.context.ordering.control, self.context.reductions
        failed = [request for request in requests if request.detail & 1]
        if failed and not control.is_from_all(failed):
            raise failed_on_some_ranks()
        if any(request.detail & 2 for request in requests):  # See Note [Agreed reductions].
            if control.maximum([digest, ~digest]) != [digest, ~digest]:
                raise cleared_differently(control)
            is_real = iter(
                control.maximum([flag for each in self._reducers for flag in each.real_gradients()])
            )
            for reducer in self._reducers:
                reducer.remove_zeros(is_real)

    @contextmanager
    def held_whole(self, module: nn.Module) -> Iterator[None]:
        """Make `module` an ordinary one inside the context. All ranks must leave it with the same weights."""
        self.reshard()
        whole, before = WholeModule(module, self.context, self.settings.device), self.context.is_held_whole
        self.context.is_held_whole, has_ended = True, False
        if self.context.is_fitting:
            whole.share_gradients()
        try:
            yield
            has_ended = True
        finally:
            self.context.is_held_whole = before
            if whole.is_sharded_anew():
                whole.keep(self.optimizers)
            else:
                self.reshard()
                whole.restore(keep_values=has_ended)

    def make_whole(self) -> None:
        """Unshard the model for good, into host memory. All ranks must call it."""
        self.reshard()
        self._replicated.hooks.close()
        WholeModule(self._model, self.context, torch.device("cpu")).keep(self.optimizers)
        self.free_buffers()

    def discover(self, optimized: Iterable[Tensor]) -> None:
        """Take in the layers and optimized tensors that are new."""
        self.reshard()
        plain = []
        for module in submodules(self._model):
            for _, param in module._parameters.items():
                if type(param) is Shard:
                    if (weight := param._distributed.owner) is not None and weight.shard is not param:
                        weight.replace_shard(param)
                elif param is not None and param.requires_grad:
                    plain.append(param)
        self._replicated.discover([*plain, *optimized], self.per_rank)

    def settle_gradients(self, optimized: Iterable[Tensor]) -> None:
        """Reduce the gradients that are still local, such as assigned ones, before gradients are used."""
        self.reshard()  # Weights that a forward without a backward has left gathered would go stale.
        self._replicated.discover(optimized, self.per_rank)
        self._reduce_leftovers()

    def parameters(self) -> list[Tensor]:
        shards = (weight.shard for unit in self._units for weight in unit.weights)
        return [*shards, *self._replicated.params, *self._local]

    def after_step(self) -> None:
        self.context.changes += 1
        self._clean_up()

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()
            unit.forget_forwards()

    def free_buffers(self) -> None:
        self._scratch.clear()

    def _clean_up(self) -> None:
        for unit in self._units:
            unit.clean_up()

    def _reduce_leftovers(self) -> None:
        self.context.ordering.control.finish_deferred()
        with torch._C._DisableFuncTorch():
            for reducer in reversed(self._reducers):
                reducer.reduce_leftovers()
            self._replicated.average()

    def _after_any_backward(self) -> None:
        """Reduce what is left after a plain `loss.backward()`, whose end only autograd knows."""
        self._scatter.finish()
        if not (self._in_own_backward or self.context.holds_back_gradients):
            self._reduce_leftovers()

    def _reduce_when_backward_ends(self) -> None:
        if (backward := torch._C._current_graph_task_id()) not in (self._awaited_backward, -1):
            self._awaited_backward = backward
            torch.autograd.Variable._execution_engine.queue_callback(self._after_any_backward)

    def _handle_edits(self, number: int, _: list[Request]) -> None:
        unit, position = self._units[number // WEIGHTS_PER_UNIT], number % WEIGHTS_PER_UNIT
        unit.weights[position].keep_edits(unit.is_gathered)

    def _handle_reduction(self, priority: int, requests: list[Request]) -> None:
        reduction = self._units[priority_of(priority)].reduction
        assert reduction is not None
        reduction.handle(requests)

    def _enter(self, function: Callable[[], _T]) -> _T:
        self._root.is_entered = self.context.is_computing = True
        try:
            with _outside_inference_mode():
                return self._root.module(function)
        except Exception:
            for unit in self._units:
                unit.end_forward()
            raise
        finally:
            self._root.is_entered = self.context.is_computing = False

    def _call_module(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        refuse_if_exporting()
        if not self._root.is_entered:
            return self._enter_for_one_call(partial(call, *args, **kwargs))
        if not torch.compiler.is_compiling() and not self._root.is_gathered:
            self._root.module.unshard()  # A `state_dict()` or an `autograd.grad` has resharded it.
        return call(*args, **kwargs)

    @torch.compiler.disable
    def _enter_for_one_call(self, call: Callable[[], _T]) -> _T:
        if torch._C._current_graph_task_id() != -1:  # This is a recomputation in backward.
            return call() if self._root.is_gathered else self._enter(call)
        try:
            with self._autocast():
                return self._enter(call)
        finally:
            if self._in_training_step:
                self._root.reshard()
            else:
                self.reshard()

    def _autocast(self) -> AbstractContextManager[Any]:
        """Force autocast for split and FP8 layers. Unlike others, they cannot gather exact weights."""
        if not (self.settings.autocasts and (self.settings.mesh.tensor > 1 or self.settings.float8)):
            return nullcontext()
        return torch.autocast(self.settings.device.type, self.settings.low_dtype)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """The gathered parameters are made once, and could never be trained if they were inference tensors."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


class CompiledForward:
    """A block's compiled `forward`. Its class marks it as ours, so a copy of the block gets the original."""

    def __init__(self, forward: Callable[..., Any], options: dict[str, Any]) -> None:
        self.__wrapped__ = forward
        self._compiled = torch.compile(forward, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)
