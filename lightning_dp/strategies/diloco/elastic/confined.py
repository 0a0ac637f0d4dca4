"""Lightning's collectives, samplers and rank zero, for replicas that must never wait for each other."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane, Intent
from lightning_dp.replicas.elastic.ledger import Terms
from lightning_dp.strategies.diloco.elastic.venue import Venue
from lightning_dp.strategies.diloco.steady import SteadyStrategy

_T = TypeVar("_T")


class ConfinedStrategy(SteadyStrategy):
    _terms: Terms | None = None
    """None in lockstep."""
    _known_venue: Venue | None = None

    @property
    def _venue(self) -> Venue:
        assert self._known_venue is not None
        return self._known_venue

    @property
    @override
    def is_global_zero(self) -> bool:
        """Without lockstep: the first rank of the replica that writes checkpoints and logs at present."""
        if self._known_venue is None:
            return super().is_global_zero
        return self._venue.is_writer and self._venue.position == 0

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Metrics are reduced within a replica, so each must evaluate on all the data."""
        trainer = self.lightning_module and self.lightning_module._trainer
        if self._known_venue is not None and trainer and (trainer.evaluating or trainer.sanity_checking):
            return {"num_replicas": self.replica_size, "rank": self._venue.position}
        return super().distributed_sampler_kwargs

    def _prepare_loader(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A sampler that has asked `torch.distributed` would give all replicas the same training data."""
        loader, own = prepare(*args, **kwargs), (self.replica_size, self._venue.position)
        for holder in (
            (loader, getattr(loader, "batch_sampler", None)) if self._module.trainer.training else ()
        ):
            sampler = getattr(holder, "sampler", None)
            if isinstance(sampler, DistributedSampler) and (sampler.num_replicas, sampler.rank) == own:
                options = (
                    self.world_size,
                    self.global_rank,
                    sampler.shuffle,
                    sampler.seed,
                    sampler.drop_last,
                )
                DistributedSampler.__init__(sampler, sampler.dataset, *options)
        return loader

    # Lightning's collectives stay within the replica, also between runs.

    def _within_replica(self) -> AbstractContextManager[None]:
        return (
            nullcontext()
            if self._known_venue is None or self._control is None
            else self._venue.within_replica()
        )

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._within_replica():
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: _T, src: int = 0) -> _T:
        if self._terms is not None and self.replica_size == 1:
            return obj
        with self._within_replica():
            return super().broadcast(obj, src)

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        with self._within_replica():
            return super().reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        with self._within_replica():
            return super().all_gather(tensor, group, sync_grads)

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._terms is None:
            return super().reduce_boolean_decision(decision, all)
        votes = int(self.reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum"))
        return votes == self.replica_size if all else votes > 0

    @override
    def _meeting(self, intent: Intent) -> ControlPlane:
        with self._within_replica():
            return super()._meeting(intent)
