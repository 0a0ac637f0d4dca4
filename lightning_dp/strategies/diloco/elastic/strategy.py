"""DiLoCo with `min_replicas` or `asynchronous`: to Lightning, each replica is a job of its own.

Process groups, the control plane and the watch span one replica. Only the keeper talks to the others.
Without `terms`, every method here leaves the work to DiLoCo in lockstep.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_dp.replicas.elastic.rounds import ElasticRounds
from lightning_dp.strategies._lightning import Trainer, TrainerFn
from lightning_dp.strategies.diloco.elastic import office
from lightning_dp.strategies.diloco.elastic.run import ElasticRun
from lightning_dp.strategies.diloco.elastic.saving import SavingStrategy
from lightning_dp.strategies.diloco.replica import ReplicaStrategy
from lightning_dp.strategies.signals import note_signals


class ElasticStrategy(SavingStrategy):
    @property
    @override
    def fragment_parameters(self) -> list[list[str]]:
        return (
            super().fragment_parameters
            if self._elastic_run is None
            else [self._elastic_run.rounds.model.stepped]
        )

    @override
    def _keep_in_step(self, trainer: Trainer) -> None:
        if self._terms is None:
            return super()._keep_in_step(trainer)
        ReplicaStrategy._keep_in_step(self, trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self._saved_ranks = [{**saved, "validation_is_due": False} for saved in self._saved_ranks]

    @override
    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self._terms is not None:
            office.note_saved_config(trainer)
        if self._terms is not None and trainer.state.fn == TrainerFn.FITTING:
            self._run = self._elastic_run = ElasticRun(trainer, self, self._undo)
            is_exact = len(self._saved_ranks) == self.world_size and self._saved_ranks[0]["loaders"]
            self._elastic_run.skipping.rereads = bool(self._saved_ranks) and not is_exact

    @override
    def _defer_signals(self, trainer: Trainer) -> None:
        if self._terms is None:
            return super()._defer_signals(trainer)
        assert self._control is not None
        note_signals(trainer, self._control, self._undo)

    def _new_elastic_rounds(self, run: ElasticRun) -> ElasticRounds:
        assert self._terms is not None and self._control is not None
        weights = self._replica_weights(self._control)
        return ElasticRounds(weights, self._round_settings, self._terms, self.traffic, run)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._elastic_run is not None and self._keeper is not None and args:
            self._elastic_run.twins.note(self._keeper, args[0])
        return super().training_step(*args, **kwargs)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._terms is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        return ReplicaStrategy.optimizer_step(self, optimizer, closure, *args, **kwargs)
