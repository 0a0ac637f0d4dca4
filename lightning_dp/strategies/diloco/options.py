"""Checks of DiLoCo's arguments."""

from datetime import timedelta
from typing import Any

from lightning_dp.comm.codecs import Codec, resolve_codec
from lightning_dp.replicas.elastic.ledger import Terms
from lightning_dp.replicas.outer import Settings
from lightning_dp.strategies import arguments


def check_settings(
    sync_every: int,
    outer_lr: float,
    outer_momentum: float,
    fragments: int,
    overlap_steps: int,
    local_share: float | None,
    compression: Codec | str | None,
) -> Settings:
    whole_number("sync_every", sync_every, 1)
    if whole_number("fragments", fragments, 1) > sync_every:
        raise ValueError(
            f"`fragments={fragments}` is more than `sync_every={sync_every}`, and each fragment needs a step "
            "of its own in a round. Use fewer fragments or a longer round."
        )
    if whole_number("overlap_steps", overlap_steps, 0) >= sync_every:
        raise ValueError(
            f"`overlap_steps={overlap_steps}` must be less than `sync_every={sync_every}`: a fragment has to "
            "arrive before it is sent again."
        )
    if not _is_number(outer_lr) or not 0 < outer_lr < float("inf"):
        raise ValueError(f"`outer_lr={outer_lr!r}` is not valid. Give a positive number, such as 0.7.")
    if local_share is None:
        local_share = 0.5 if overlap_steps else 0.0
    for name, value in (("outer_momentum", outer_momentum), ("local_share", local_share)):
        if not _is_number(value) or not 0 <= value < 1:
            raise ValueError(f"`{name}={value!r}` is not valid. Give a number from 0 up to, but not, 1.")
    codec = resolve_codec(compression)
    return Settings(sync_every, outer_lr, outer_momentum, fragments, overlap_steps, local_share, codec)


def check_terms(
    settings: Settings,
    min_replicas: int | None,
    asynchronous: bool,
    grace_period: float | timedelta,
    heartbeat_timeout: float | timedelta,
    timeout: timedelta | None,
) -> Terms | None:
    """None for DiLoCo in lockstep."""
    grace = arguments.duration("grace_period", grace_period).total_seconds()
    heartbeat = arguments.duration("heartbeat_timeout", heartbeat_timeout).total_seconds()
    if not arguments.flag("asynchronous", asynchronous) and min_replicas is None:
        return None
    least = 1 if min_replicas is None else whole_number("min_replicas", min_replicas, 1)
    for name, default in (("fragments", 1), ("overlap_steps", 0), ("local_share", 0)):
        if (value := getattr(settings, name)) != default:
            raise ValueError(
                f"`{name}={value}` cannot be combined with `min_replicas` or `asynchronous=True`, under "
                "which the whole model is merged at the end of a round. Use `compression` to send less."
            )
    seconds = 1800.0 if timeout is None else timeout.total_seconds()
    grace, heartbeat = min(grace, seconds), min(heartbeat, seconds)
    return Terms(least, asynchronous, grace, heartbeat, seconds, patience=min(3 * heartbeat, seconds))


def whole_number(name: str, value: Any, least: int) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"`{name}={value!r}` is not valid. Give a whole number, {least} or more.")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
