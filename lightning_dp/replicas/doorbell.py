"""Lets any rank call the others to a meeting, at no cost while nobody does."""

import torch
import torch.distributed as dist


class Doorbell:
    """A receive from every peer is always posted, and Gloo's own thread fills it. Listening is a look."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._peers = [peer for peer in range(group.size()) if peer != group.rank()]
        with torch.inference_mode(False):
            self._inbox = torch.zeros(group.size(), 1, dtype=torch.int64, device="cpu")
        self._receives = {peer: self._listen(peer) for peer in self._peers}
        self._sends: list[dist.Work] = []  # a send that is dropped may never arrive
        # Calls are numbered, so that one that arrives after its meeting is not answered again.
        self._latest = self._answered = 0

    def ring(self) -> None:
        if not self.is_ringing():
            self._latest = self._answered + 1
            number = torch.tensor([self._latest], device="cpu")
            self._sends += [self._group.send([number], peer, 0) for peer in self._peers]

    def is_ringing(self) -> bool:
        for peer, (arrived,) in enumerate(self._inbox.tolist()):
            if arrived:
                self._receives[peer].wait()
                self._latest = max(self._latest, int(self._inbox[peer]))
                self._receives[peer] = self._listen(peer)
        return self._latest > self._answered

    def answer(self) -> None:
        """All ranks must call it, when they have met."""
        self._answered += 1

    def _listen(self, peer: int) -> dist.Work:
        return self._group.recv([self._inbox[peer].zero_()], peer, 0)
