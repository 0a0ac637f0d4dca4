"""Offer a service on the control plane for the length of one run."""

from collections.abc import Callable
from contextlib import ExitStack

from lightning_dp.comm.control import ControlPlane, Intent, Request


def offer(
    control: ControlPlane, intent: Intent, service: Callable[[list[Request]], object], undo: ExitStack
) -> None:
    control.services[intent] = service
    undo.callback(control.services.pop, intent, None)
