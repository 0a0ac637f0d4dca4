"""All ranks of a replica wait for the keeper's answer, and meanwhile fetch what a joiner needs."""

import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_dp.comm.control import Intent
from lightning_dp.replicas.elastic.keeper import Answer, Keeper
from lightning_dp.replicas.elastic.merge import Wish
from lightning_dp.replicas.elastic.mirror import Mirror

_SECONDS_BETWEEN_NEWS = 1.0


def await_answer(keeper: Keeper | None, model: Mirror, capture: Callable[[], Any]) -> Answer | None:
    """The mates hear from the first rank every second, so that their wait has no limit of its own."""
    control = model.weights.control
    while True:
        reply: Any = None
        if keeper is not None:
            with suppress(queue.Empty):
                reply = keeper.replies.get(timeout=_SECONDS_BETWEEN_NEWS)
        control.meet(Intent.SYNC_BUFFERS)
        is_answer, wish = control.share((isinstance(reply, Answer), isinstance(reply, tuple) and reply[0]))
        if is_answer:
            return reply
        if wish:
            granted = _grant(Wish(*wish), model, capture)
            if reply is not None:
                reply[1].set_result(granted)


def _grant(wish: Wish, model: Mirror, capture: Callable[[], Any]) -> dict[str, Any]:
    with model.weights.opened():
        tensors = model.read(wish.tensors)
    return {"tensors": tensors, "training": capture() if wish.training else None}
