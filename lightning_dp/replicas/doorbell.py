"""Lets any rank call the others to a meeting, at no cost while nobody does."""

import torch
import torch.distributed as dist

from lightning_dp.comm.topology import connected_peers, is_large


class Doorbell:
    """A receive from every connected peer is always posted, and Gloo's own thread fills it.

    Listening is a look. In a large group a rank passes on what it hears, so all know within log N looks.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._peers = connected_peers(group.rank(), group.size())
        with torch.inference_mode(False):
            self._inbox = torch.zeros(len(self._peers), 1, dtype=torch.int64, device="cpu")
        self._receives = list(map(self._listen, range(len(self._peers))))
        self._sends: list[dist.Work] = []  # a send that is dropped may never arrive
        # Calls are numbered, so that one that arrives after its meeting is not answered again.
        self._latest = self._answered = 0

    def ring(self) -> None:
        if not self.is_ringing():
            self._latest = self._answered + 1
            self._tell_peers()

    def is_ringing(self) -> bool:
        known = self._latest
        for position, (arrived,) in enumerate(self._inbox.tolist()):
            if arrived:
                self._receives[position].wait()
                self._latest = max(self._latest, int(self._inbox[position]))
                self._receives[position] = self._listen(position)
        if self._latest > known and is_large(self._group.size()):
            self._tell_peers()
        return self._latest > self._answered

    def answer(self) -> None:
        """All ranks must call it, when they have met."""
        self._answered += 1

    def _tell_peers(self) -> None:
        number = torch.tensor([self._latest], device="cpu")
        self._sends += [self._group.send([number], peer, 0) for peer in self._peers]

    def _listen(self, position: int) -> dist.Work:
        return self._group.recv([self._inbox[position].zero_()], self._peers[position], 0)
