"""Replicas that train on their own, and merge their progress once a round."""

from datetime import timedelta
from typing import Any

from lightning_dp._values import Count, NoneWord
from lightning_dp.comm.codecs import Codec
from lightning_dp.strategies.diloco import options
from lightning_dp.strategies.diloco.elastic.strategy import ElasticStrategy


class DiLoCoStrategy(ElasticStrategy):
    """For slow links. Each replica takes many steps, and an outer optimizer steps on their mean progress.

    Args:
        sync_every: The length of a round, in optimizer steps.
        outer_lr: The learning rate of the outer optimizer, which is SGD with Nesterov momentum.
        outer_momentum: Its momentum. With 0 and `outer_lr=1`, a round averages the replicas.
        fragments: Into how many parts of equal size the model is cut. They are sent in turn over a round.
        overlap_steps: For how many steps training goes on while a fragment travels.
        local_share: How much of its own weights a replica keeps when a fragment arrives. By default it
            is 0.5 with `overlap_steps`, and 0 without.
        compression: How the deltas between replicas are encoded: a codec or its name, such as "int4".
        replica_size: How many consecutive ranks form a replica. They average gradients in every step.
        stage: What the ranks of a replica shard: 0 is DDP, and 1 to 3 are ZeRO's stages.
        min_replicas: If given, rounds go on without replicas that are dead or late, and restarted ones
            join. With fewer than this many, the run saves and stops.
        asynchronous: Whether each replica merges on its own, under delayed Nesterov momentum, after a
            number of steps that fits its speed. It survives faults as `min_replicas=1` does.
        grace_period: Without lockstep, how long a round waits for the other replicas once `min_replicas`
            have ended it, as a `timedelta` or in seconds.
        heartbeat_timeout: Without lockstep, after how long a silence a replica counts as dead, as a
            `timedelta` or in seconds. A run waits three times as long for a missing replica or store, and
            six times under `lightning-dp launch`.
    """

    strategy_name = "ldp_diloco"

    def __init__(
        self,
        sync_every: Count = 500,
        *,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        fragments: Count = 1,
        overlap_steps: Count = 0,
        local_share: float | NoneWord | None = None,
        compression: Codec | str | None = None,
        replica_size: Count = 1,
        stage: int = 0,
        min_replicas: Count | NoneWord | None = None,
        asynchronous: bool = False,
        grace_period: float | timedelta = 5,
        heartbeat_timeout: float | timedelta = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(replica_size=replica_size, stage=stage, **kwargs)
        self._round_settings = options.check_settings(
            sync_every, outer_lr, outer_momentum, fragments, overlap_steps, local_share, compression
        )
        self._terms = options.check_terms(
            self._round_settings, min_replicas, asynchronous, grace_period, heartbeat_timeout, self._timeout
        )
