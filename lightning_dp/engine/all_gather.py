"""At stages 1 and 2, all-gather the stepped shards of the weights while the next forward already runs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch._dynamo import callback_handler
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from typing_extensions import override

from lightning_dp.comm.transport import Pending, Transport
from lightning_dp.engine.bucket import Bucket
from lightning_dp.engine.interop.guard import ValueProvider, can_guard, guard, is_guarded, unguard
from lightning_dp.engine.weights import ResidentWeights


class _UntilFirstUse(ValueProvider):
    """Calls `unguard` when a guarded parameter is first used."""

    def __init__(self, unguard: Callable[[], None]) -> None:
        self._unguard = unguard

    @override
    @contextmanager
    def provide(self, read_only: bool = False) -> Iterator[None]:
        with temporarily_clear_interpreter_stack():  # Otherwise `torch.func` would wrap our tensors.
            self._unguard()
        yield


class WeightGatherer:
    """Starts a bucket's all-gather after its step, and waits for it as late as is safe.

    While the gather is in flight, the bucket's parameters carry a *guard* (`interop/guard.py`): the first
    torch function that uses one waits for the gather. If a bucket cannot be guarded, the step itself waits.

    Compiled code, TorchScript and C++ extensions read tensors past the guard, so they turn the overlap off.
    A callback reports compilation. The others show in a *dry run*: the first forward runs with guards on
    valid weights, and a parameter that gets a gradient with its guard still in place was read past it.
    """

    def __init__(self, transport: Transport, overlap: bool) -> None:
        self._transport = transport
        self._overlap = overlap
        self._guarded: dict[ResidentWeights, Pending] = {}
        self._unguarded: list[Pending] = []  # The gathers that must finish before the step returns.
        self.dry_run_params: dict[int, Tensor] = {}
        self._had_dry_run = False

    def start_dry_run_once(self, buckets: list[Bucket]) -> None:
        """Before the first forward, put guards that have nothing to wait for on the parameters."""
        if self._overlap and not self._had_dry_run:
            self._had_dry_run = True
            params = [p for b in buckets if _is_gathered_after_steps(b) for p in b.gradients.params]
            self._watch_compiler()
            self.dry_run_params = {id(param): param for param in params if can_guard(param)}
            for param in self.dry_run_params.values():
                guard(param, _UntilFirstUse(partial(unguard, param)))

    @torch.compiler.disable
    def check_dry_run(self, param_with_gradient: Tensor) -> None:
        if id(param_with_gradient) in self.dry_run_params and is_guarded(param_with_gradient):
            self._stop_overlapping()

    def end_dry_run(self) -> None:
        while self.dry_run_params:
            unguard(self.dry_run_params.popitem()[1])

    def start(self, bucket: Bucket) -> None:
        """Start to gather a bucket that every rank has just stepped."""
        if not _is_gathered_after_steps(bucket):
            return
        weights, params = bucket.weights, bucket.gradients.params
        assert isinstance(weights, ResidentWeights)
        can_overlap = self._overlap and not weights.is_aliased() and all(map(can_guard, params))
        pending = self._transport.all_gather(weights.full, bucket.plan.bounds)
        if can_overlap:
            self._watch_compiler()
            self._guarded[weights] = pending
            weights.install_guards(_UntilFirstUse(partial(self._finish_guarded, weights)))
        else:
            self._unguarded.append(pending)

    def wait_unguarded(self) -> None:
        while self._unguarded:
            with self._transport.compute_streams.joined():
                self._unguarded.pop().wait()

    def wait_all(self) -> None:
        self.wait_unguarded()
        for weights in list(self._guarded):
            self._finish_guarded(weights)

    def close(self) -> None:
        """Remove all guards, without waiting for ranks that may be gone."""
        self.end_dry_run()
        if self._guarded or self._unguarded:
            warnings.warn(
                "The run has failed while the ranks were exchanging updated weights, so this rank's model "
                "may be a mixture of its last two steps. Load a checkpoint before you use it.",
                stacklevel=1,
            )
        while self._guarded:
            self._guarded.popitem()[0].remove_guards()
        if self._stop_overlapping in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self._stop_overlapping)

    def _finish_guarded(self, weights: ResidentWeights) -> None:
        with self._transport.compute_streams.joined():
            self._guarded[weights].wait()
        del self._guarded[weights]
        weights.remove_guards()

    def _stop_overlapping(self, *_: object) -> None:
        self._overlap = False
        self.end_dry_run()
        self.wait_all()

    def _watch_compiler(self) -> None:
        if self._stop_overlapping not in callback_handler.start_callbacks:  # `compiler.reset()` clears them.
            callback_handler.register_start_callback(self._stop_overlapping)


def _is_gathered_after_steps(bucket: Bucket) -> bool:
    return bucket.plan.sharded and isinstance(bucket.weights, ResidentWeights)
