"""Checks of DiLoCo's arguments."""

from datetime import timedelta

from lightning_dp import _values
from lightning_dp._values import Count, NoneWord
from lightning_dp.comm.codecs import Codec, resolve_codec
from lightning_dp.replicas.elastic.ledger import Terms
from lightning_dp.replicas.outer import Settings


def check_settings(
    sync_every: Count,
    outer_lr: float,
    outer_momentum: float,
    fragments: Count,
    overlap_steps: Count,
    local_share: float | NoneWord | None,
    compression: Codec | str | None,
) -> Settings:
    sync_every = _values.count("sync_every", sync_every, 1)
    if (fragments := _values.count("fragments", fragments, 1)) > sync_every:
        raise ValueError(
            f"`fragments={fragments}` is more than `sync_every={sync_every}`, and each fragment needs a step "
            "of its own in a round. Use fewer fragments or a longer round."
        )
    if (overlap_steps := _values.count("overlap_steps", overlap_steps)) >= sync_every:
        raise ValueError(
            f"`overlap_steps={overlap_steps}` must be less than `sync_every={sync_every}`: a fragment has to "
            "arrive before it is sent again."
        )
    outer_lr = _values.positive("outer_lr", outer_lr, "", most=1e6)
    outer_momentum = _values.fraction("outer_momentum", outer_momentum)
    if _values.optional(local_share) is None:
        local_share = 0.5 if overlap_steps else 0.0
    local_share = _values.fraction("local_share", local_share)
    codec = resolve_codec(compression)
    return Settings(sync_every, outer_lr, outer_momentum, fragments, overlap_steps, local_share, codec)


def check_terms(
    settings: Settings,
    min_replicas: Count | NoneWord | None,
    asynchronous: bool,
    grace_period: float | timedelta,
    heartbeat_timeout: float | timedelta,
    timeout: timedelta | None,
) -> Terms | None:
    """None for DiLoCo in lockstep."""
    grace = _values.duration("grace_period", grace_period).total_seconds()
    heartbeat = _values.duration("heartbeat_timeout", heartbeat_timeout).total_seconds()
    least = _values.optional_count("min_replicas", min_replicas, 1)
    if not _values.flag("asynchronous", asynchronous) and least is None:
        return None
    for name, default in (("fragments", 1), ("overlap_steps", 0), ("local_share", 0)):
        if (value := getattr(settings, name)) != default:
            raise ValueError(
                f"`{name}={value}` cannot be combined with `min_replicas` or `asynchronous=True`, under "
                "which the whole model is merged at the end of a round. Use `compression` to send less."
            )
    seconds = 1800.0 if timeout is None else timeout.total_seconds()
    grace, heartbeat = min(grace, seconds), min(heartbeat, seconds)
    return Terms(least or 1, asynchronous, grace, heartbeat, seconds, patience=min(3 * heartbeat, seconds))
