"""The control plane of ranks that run the same steps, but not at the same time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from typing_extensions import override

from lightning_dp.comm.control import ControlPlane, Intent, Row, Rows
from lightning_dp.comm.users_calls import COLLECTIVES
from lightning_dp.replicas.versions.member import Member
from lightning_dp.replicas.versions.sequencer import Position

Refusal = Callable[[str], BaseException]


class VersionPlane(ControlPlane):
    """During an epoch no meeting shows who has passed a milestone, so the sequencer does.

    Notices reach it with every message, and come back with an update, after which all ranks act on them.
    """

    def __init__(self, group: dist.ProcessGroup, device_group: dist.ProcessGroup) -> None:
        super().__init__(group, device_group)
        self.member: Member | None = None
        """Set during an epoch."""
        self._refusal: Refusal | None = None

    def position(self) -> Position:
        return Position(self.milestones, self.meetings, int(self.notices))

    @contextmanager
    def alone(self, refusal: Refusal) -> Iterator[None]:
        """For code that the other ranks do not run: a call that needs them raises `refusal(its name)`."""
        self._refusal = refusal
        try:
            yield
        finally:
            self._refusal = None

    def watch_default_group(self, undo: ExitStack) -> None:
        """Have `alone` also refuse direct calls to `torch.distributed`, which would wait for ever."""

        def watched(collective: Callable[..., Any]) -> Callable[..., Any]:
            def call(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
                if self._refusal is not None and group is dist.group.WORLD:
                    raise self._refusal("torch.distributed")
                return collective(group, *args, **kwargs)

            return call

        for name, method in list(vars(dist.ProcessGroup).items()):  # an instance takes no attributes
            if name.startswith(COLLECTIVES):
                undo.callback(setattr, dist.ProcessGroup, name, method)
                setattr(dist.ProcessGroup, name, watched(method))

    @override
    def unanimous(self, milestone: Intent, condition: bool) -> bool:
        if self.member is None:
            return super().unanimous(milestone, condition)
        holds = condition and self.member.vote()
        self.milestones += 1
        return holds

    @override
    def _roll_call(self, own: Row) -> Rows:
        doing = Intent(own.intent).name.lower().replace("_", " ")
        if self._refusal is not None:
            raise self._refusal(doing)
        if self.member is not None:
            self.member.announce_meeting(doing)
        return super()._roll_call(own)
