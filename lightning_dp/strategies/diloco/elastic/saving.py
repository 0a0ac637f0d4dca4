"""Checkpoints without lockstep. The writer's replica takes them alone, while it holds the global model."""

import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.checkpoint.format import PRIVATE_KEY
from lightning_dp.comm.control import Intent
from lightning_dp.replicas.elastic.ledger import Terms
from lightning_dp.replicas.elastic.store import StoreUnreachableError
from lightning_dp.strategies._lightning import Path
from lightning_dp.strategies.diloco.elastic.member import MemberStrategy
from lightning_dp.strategies.diloco.elastic.run import ElasticRun
from lightning_dp.strategies.diloco.replica import ReplicaStrategy
from lightning_dp.strategies.diloco.steady import KEY
from lightning_dp.strategies.resuming import capture_rank


class SavingStrategy(MemberStrategy):
    _elastic_run: ElasticRun | None = None

    @property
    @override
    def _is_first_replica(self) -> bool:
        return self._terms is not None or super()._is_first_replica

    def _whole_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        control = self._meeting(Intent.SAVE_CHECKPOINT)
        return self._store.gather(self._local_optimizer_state(optimizer), control)

    @override
    def _local_extras(self) -> dict[str, Any]:
        run = self._elastic_run
        if self._terms is None:
            return super()._local_extras()
        extras = ReplicaStrategy._local_extras(self)
        if run is None or not run.rounds.is_started or self._venue.position:
            return extras
        if self.world_size > self.replica_size:  # where the loop is, since other slots' state is not at hand
            extras = extras | {"ranks": [capture_rank(self._module.trainer, {})]}
        return extras | {KEY: {"ranks": {0: {"clock": run.rounds.clock}}, **run.rounds.outer_state()}}

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        run, venue = self._elastic_run, self._known_venue
        if run.writes if run else venue is None or venue.is_writer:
            with self._within_replica():
                super().save_checkpoint(checkpoint, filepath, storage_options)
        if self._known_venue is not None and self._terms is not None and self._supervisor is None:
            self._await_writer(self._terms)

    def _await_writer(self, terms: Terms) -> None:
        """After a run, a script may go on to read the file on every rank. The writer may be dead by now."""
        venue = self._venue
        venue.saves += 1
        key, deadline = f"lightning_dp/saved/{venue.run}/{venue.saves}", time.monotonic() + terms.patience
        line = venue.line(terms.heartbeat_timeout)
        with ExitStack() as undo:
            undo.callback(line.close)
            undo.enter_context(suppress(StoreUnreachableError))
            if venue.is_writer:
                line.call(lambda store: store.set(key, "1"))
            while not line.call(lambda store: store.check([key])):
                if time.monotonic() > deadline:
                    warnings.warn(
                        "The replica that writes checkpoints has yet to save this one.", stacklevel=1
                    )
                    break
                time.sleep(0.02)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._elastic_run is None:
            return super().load_optimizer_state_dict(checkpoint)
        private = dict(checkpoint.get(PRIVATE_KEY, {}))
        saved = private.pop(KEY, {})
        self._elastic_run.forget()
        self._elastic_run.rounds.resume(saved if checkpoint["optimizer_states"] else {})
        ReplicaStrategy.load_optimizer_state_dict(self, {**checkpoint, PRIVATE_KEY: private})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_elastic_run": None}
