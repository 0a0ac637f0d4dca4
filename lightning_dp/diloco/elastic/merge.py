"""Carries out a planned merge between elastic replicas. See Note [Merges].

`MergeRunner` starts a `Merge` for each plan, which computes the result over a `MergeGroup`.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dp.comm import messages
from lightning_dp.comm.codecs import Segment
from lightning_dp.comm.messages import leaves, map_leaves
from lightning_dp.comm.p2p import P2PTransport
from lightning_dp.comm.transport import Traffic
from lightning_dp.diloco.elastic.membership import (
    PREFIX,
    Ask,
    ElasticSettings,
    Heartbeat,
    Membership,
    Plan,
    RunRecord,
    slot_of,
)
from lightning_dp.diloco.elastic.store import StoreClient
from lightning_dp.diloco.groups import HOST
from lightning_dp.diloco.outer import GlobalState, Offer, RoundSettings, Tensors, squared_norm
from lightning_dp.engine.zero3.weights import checksum

_CHUNK_BYTES = 2**22
_POLL_SECONDS = 0.005
_UNUSED_TAG = 2**20

_log = logging.getLogger(__name__)


def gloo_options(address: str, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return options


class _GlooTransfer(NamedTuple):
    work: dist.Work
    seconds: float

    def wait(self) -> None:
        self.work.wait(timedelta(seconds=self.seconds))


class MergeGroup:
    """A Gloo group for one set of members. Any thread can abort it, and a new one is then built.

    It implements as much of `ProcessGroup` as `P2PTransport` and `messages.exchange` use.
    """

    def __init__(self, members: Sequence[str], token: str, seconds: float) -> None:
        self.members = sorted(members, key=lambda member: (len(member), member))
        self.seconds = seconds  # How long one transfer may take.
        self.bytes_sent = 0
        self._rank = self.members.index(token)
        self._broken = threading.Event()
        self._backend: Any = None
        self._created = time.monotonic()
        self.transport = P2PTransport(cast(dist.ProcessGroup, self), HOST, Traffic())

    @property
    def is_broken(self) -> bool:
        return self._broken.is_set()

    @property
    def is_overdue(self) -> bool:
        """Whether it should have connected by now."""
        return self._backend is None and self.size() > 1 and time.monotonic() - self._created > self.seconds

    def connect(self, client: StoreClient, number: int, address: str | None) -> None:
        if self._backend is not None or self.size() == 1:
            return
        self._store = _GlooStore(client, f"{PREFIX}team/{number}/", self._broken, self.seconds)
        timeout = timedelta(seconds=self.seconds)
        options = timeout if address is None else gloo_options(address, timeout)
        self._backend = dist.ProcessGroupGloo(self._store, self._rank, self.size(), options)
        if self.is_broken:
            self.abort()

    def abort(self) -> None:
        """Break the group. Gloo has no abort, but a wait that times out closes all connections."""
        self._broken.set()
        for peer in self.peers if self._backend is not None else ():
            with suppress(RuntimeError):
                work = self._backend.recv([torch.empty(1, device=HOST)], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.size()) if rank != self._rank]

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self.members)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> _GlooTransfer:
        return _GlooTransfer(self._backend.send(tensors, peer, tag), self.seconds)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> _GlooTransfer:
        return _GlooTransfer(self._backend.recv(tensors, peer, tag), self.seconds)

    def share_all(self, message: Any) -> dict[str, Any]:
        received = self._exchange(dict.fromkeys(self.peers, message), self.peers)
        return {member: received.get(rank, message) for rank, member in enumerate(self.members)}

    def send_tree(self, tree: Any, member: str) -> None:
        """Send the structure as one message, and then the tensors in chunks.

        One message for everything would need a second copy of the model, and outlast the time limit.
        """

        def outline(_: Any, leaf: Any) -> Any:
            is_tensor = isinstance(leaf, Tensor)
            return {"tensor of": leaf.new_empty(0), "shape": [*leaf.shape]} if is_tensor else leaf

        peer = self.members.index(member)
        self._exchange({peer: map_leaves(outline, tree)}, [])
        for tensor in (leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)):
            for chunk in _chunks(tensor.detach().to(HOST).contiguous()):
                self.send([chunk], peer, 0).wait()
            self.bytes_sent += tensor.nbytes

    def receive_tree(self, member: str) -> Any:
        peer = self.members.index(member)

        def filled(node: Any) -> Any:
            if isinstance(node, list | tuple):
                return type(node)(map(filled, node))
            if not isinstance(node, dict):
                return node
            if "tensor of" not in node:
                return {key: filled(value) for key, value in node.items()}
            tensor = node["tensor of"].new_empty(node["shape"])
            for chunk in _chunks(tensor):
                self.recv([chunk], peer, 0).wait()
            return tensor

        return filled(self._exchange({}, [peer])[peer])

    def _exchange(self, outgoing: dict[int, Any], sources: Sequence[int]) -> dict[int, Any]:
        return messages.exchange(cast(dist.ProcessGroup, self), outgoing, sources, HOST)


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).view(torch.uint8).split(_CHUNK_BYTES) if tensor.numel() else ()


class _GlooStore(dist.Store):
    """The store in which Gloo's ranks find each other. Its waits end when the group is aborted."""

    def __init__(self, client: StoreClient, prefix: str, broken: threading.Event, seconds: float) -> None:
        super().__init__()
        self._client, self._prefix, self._broken, self._seconds = client, prefix, broken, seconds

    def set(self, key: str, value: Any) -> None:
        self._client.call(lambda store: store.set(self._prefix + key, value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._client.call(lambda store: store.get(self._prefix + key))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + self._seconds
        while not self._client.call(lambda store: store.check([self._prefix + key for key in keys])):
            if self._broken.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                raise RuntimeError("A replica did not come to the exchange.")


class ReplicasDifferError(RuntimeError):
    """The replicas have different settings or models, so another try cannot help."""


class HandoverRequest(NamedTuple):
    """What joiners need from the training thread: some followers, and perhaps the inner training state."""

    tensors: list[str]
    training: bool


@dataclass
class MergeMember:
    """What one replica brings to every merge, and keeps between merges."""

    token: str
    settings: RoundSettings
    elastic: ElasticSettings
    description: list[str] = field(default_factory=list)  # All that must be equal in the replicas.
    state: GlobalState = field(default_factory=GlobalState)
    late: list[Offer] = field(default_factory=list)  # Offers that have missed their round.
    residuals: dict[str, Any] = field(default_factory=dict)  # The codec's error feedback.


class Merge:
    """One member's part in one plan. It works on a copy of `member`, which counts only after the commit."""

    def __init__(
        self,
        plan: Plan,
        member: MergeMember,
        offer: Offer | None,
        group: MergeGroup,
        fetch: Callable[[HandoverRequest], Any],
    ) -> None:
        self.plan, self.group, self.offer = plan, group, offer
        self.member = replace(member, late=list(member.late))
        self.late = [] if plan.kind == Ask.VIEW else list(member.late)
        self.handover: dict[str, Any] | None = None
        self.bytes_sent = 0
        self._fetch = fetch
        self._is_joining = member.token in plan.joiners
        self._fresh = offer if member.token in plan.askers and plan.kind != Ask.JOIN else None

    def run(self, step: int) -> None:
        group = self.group
        before = group.bytes_sent + group.transport.traffic.bytes_sent
        reports = group.share_all(self._report(step))
        if self.plan.joiners:
            self._admit(reports)
        if self.plan.kind != Ask.JOIN:
            self._merge_weights(reports)
            self._merge_followers({token: report for token, report in reports.items() if report["fresh"]})
        self.bytes_sent = group.bytes_sent + group.transport.traffic.bytes_sent - before

    @property
    def _offers(self) -> list[Offer]:
        return [offer for offer in (self._fresh, *self.late) if offer is not None and offer.deltas]

    def _report(self, step: int) -> dict[str, Any]:
        member, fresh = self.member, self._fresh
        report: dict[str, Any] = {"offers": [(o.work, o.squares) for o in self._offers], "fresh": None}
        if fresh is not None:
            changed = fresh.followers.items()
            report["fresh"] = {
                "work": fresh.work,
                "followers": {n: (fresh.checksums[n], str(t.dtype), tuple(t.shape)) for n, t in changed},
                "thawed": fresh.thawed,
                "frozen": fresh.frozen,
            }
        if self.plan.joiners and (self._is_joining or member.token == self.plan.askers[0]):
            assert self.offer is not None
            report |= {"description": member.description, "checksums": self.offer.checksums, "step": step}
            if self.plan.kind == Ask.JOIN:  # Replicas that had the same seed need not send weights.
                report["weights"] = [checksum(values) for values in member.state.weights.values()]
        return report

    # Joining

    def _admit(self, reports: Mapping[str, Any]) -> None:
        group, member, plan, source = self.group, self.member, self.plan, self.plan.askers[0]
        for joiner in plan.joiners:
            if reports[joiner]["description"] != reports[source]["description"]:
                raise _difference(reports, source, joiner, joiner == member.token or plan.kind == Ask.JOIN)
        usual, group.seconds = group.seconds, member.elastic.timeout  # A large model takes long to send.
        if member.token == source:
            self._hand_over(reports)
        elif self._is_joining:
            fields, self.handover = group.receive_tree(source)
            member.state = GlobalState(**{"weights": member.state.weights, **fields})
        group.share_all(None)
        group.seconds = usual

    def _hand_over(self, reports: Mapping[str, Any]) -> None:
        state, own = self.member.state, reports[self.member.token]
        theirs = [reports[joiner] for joiner in self.plan.joiners]
        untracked = (n for n in own["checksums"] if n not in state.followers and n not in state.weights)
        differing = [
            n for n in untracked if any(r["checksums"].get(n) != own["checksums"][n] for r in theirs)
        ]
        is_ahead = self.plan.kind != Ask.JOIN or any(report["step"] != own["step"] for report in theirs)
        handover = self._fetch(HandoverRequest(differing, is_ahead))
        for joiner, report in zip(self.plan.joiners, theirs, strict=True):
            fields = dict(vars(state))
            if "weights" in own and report["weights"] == own["weights"]:
                del fields["weights"]
            self.group.send_tree((fields, handover), joiner)

    # The parameters that the outer optimizer steps

    def _merge_weights(self, reports: Mapping[str, Any]) -> None:
        member, kind, state = self.member, self.plan.kind, self.member.state
        offers = [offer for report in reports.values() for offer in report["offers"]]
        fresh = [report["fresh"] for report in reports.values() if report["fresh"]]
        work, replicas = sum(amount for amount, _ in offers), self.group.size() - len(self.plan.joiners)
        by_work = bool(work) and not member.elastic.asynchronous
        total = work if by_work else len(self.plan.askers)
        if kind == Ask.STOP and member.elastic.asynchronous:
            total = replicas
        elif kind == Ask.STOP and by_work and not any(report["work"] for report in fresh):
            total += state.work  # late work is part of the round that has just ended
        if kind == Ask.ROUND:
            state = member.state = replace(state, rounds=state.rounds + 1, work=work)
        if not offers:
            return
        delta = self._mean([(offer.work if by_work else 1, offer) for offer in self._offers], total)
        # Momentum must move neither frozen parameters nor a model that nobody has trained.
        frozen = [name for name in delta if all(name in report["frozen"] for report in fresh)]
        plain = {name: delta.pop(name) for name in (frozen if kind == Ask.ROUND and work else list(delta))}
        unchanged = {name for name in frozen if not any(report["frozen"][name] for report in fresh)}
        state = state.moved({name: values for name, values in plain.items() if name not in unchanged})
        if kind == Ask.ROUND and work and member.elastic.asynchronous:
            state = state.stepped(delta, member.settings, delay=replicas)
        elif kind == Ask.ROUND and work:
            spread = sum(amount * squares for amount, squares in offers) / work
            spread -= sum(squared_norm(values.view(-1)) for values in (*delta.values(), *plain.values()))
            state = replace(state.stepped(delta, member.settings), drift=math.sqrt(max(spread, 0.0)))
        member.state = state

    def _mean(self, weighted: Sequence[tuple[int, Offer]], total: int) -> Tensors:
        member, transport = self.member, self.group.transport
        codec = member.settings.codec if self.plan.kind == Ask.ROUND and self.group.size() > 1 else None
        means: Tensors = {}
        for flat, segments in _flats(member.state.weights):
            for weight, offer in weighted:
                for segment in (s for s in segments if weight and s.name in offer.deltas):
                    segment.within(flat).add_(
                        offer.deltas[segment.name], alpha=weight * self.group.size() / total
                    )
            if codec is not None and flat.numel():
                channel, narrow = codec.open(transport, flat.numel(), segments), flat.float()
                channel.load_state_dict(member.residuals)
                channel.all_reduce(narrow).wait()
                flat.copy_(narrow)
                member.residuals = member.residuals | channel.state_dict()
            else:
                self._average(flat)
            means |= {segment.name: segment.within(flat) for segment in segments}
        return means

    def _average(self, flat: Tensor) -> None:
        if self.group.size() > 1 and flat.numel():
            self.group.transport.all_reduce(flat).wait()

    def _merge_followers(self, reports: Mapping[str, Any]) -> None:
        """Average the followers that have changed. Integers come from the replica that has worked most."""
        member, group = self.member, self.group
        fresh = {token: report["fresh"] for token, report in reports.items()}
        own = {} if self._fresh is None else self._fresh.followers
        names = dict.fromkeys(name for report in fresh.values() for name in report["followers"])
        copied: dict[str, list[str]] = {}
        shares: dict[str, float] = {}
        templates: Tensors = {}
        for name in (name for name in names if name not in member.state.weights):
            forms = {
                t: report["followers"][name] for t, report in fresh.items() if name in report["followers"]
            }
            busiest = max(forms, key=lambda token: fresh[token]["work"])
            _, dtype, shape = forms[busiest]
            work = {t: fresh[t]["work"] for t, form in forms.items() if form[1:] == (dtype, shape)}
            template = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="meta")
            if template.is_floating_point() and work[busiest] and len({forms[t] for t in work}) > 1:
                templates[name], shares[name] = template, work.get(member.token, 0) / sum(work.values())
            else:
                copied.setdefault(busiest, []).append(name)
        values: Tensors = {}
        for flat, segments in _flats(templates):
            for segment in (segment for segment in segments if shares[segment.name]):
                torch.mul(own[segment.name], shares[segment.name] * group.size(), out=segment.within(flat))
            self._average(flat)
            values |= {segment.name: segment.within(flat) for segment in segments}
        for source, some in copied.items():
            if source != member.token:
                values |= group.receive_tree(source)
                continue
            values |= (tree := {name: own[name] for name in some})
            for peer in group.peers:
                group.send_tree(tree, group.members[peer])
        thawed = dict.fromkeys(name for report in fresh.values() for name in report["thawed"])
        member.state = member.state.with_followers(values, thawed if self.plan.kind == Ask.ROUND else ())


def _flats(tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, list[Segment]]]:
    """Return a zeroed flat buffer for the tensors of each dtype, with their segments in it."""
    flats = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        same_dtype = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
        *offsets, size = accumulate((tensor.numel() for tensor in same_dtype.values()), initial=0)
        segments = [
            Segment(n, at, tuple(t.shape)) for (n, t), at in zip(same_dtype.items(), offsets, strict=True)
        ]
        flats.append((torch.zeros(size, dtype=dtype, device=HOST), segments))
    return flats


def _difference(reports: Mapping[str, Any], source: str, joiner: str, is_fatal: bool) -> RuntimeError:
    pairs = zip_longest(reports[source]["description"], reports[joiner]["description"], fillvalue="nothing")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return (ReplicasDifferError if is_fatal else RuntimeError)(
        f"The replicas have different settings or models: where replica {slot_of(source)} has {ours}, "
        f"replica {slot_of(joiner)} has {theirs}. Start all with the same script and arguments."
    )


class MergeRunner:
    """Runs each `Merge` for the coordinator, and reuses the group for as long as it works.

    Every merge gets a new thread, so that one that hangs on a frozen peer does not hold up the next.
    """

    def __init__(
        self,
        membership: Membership,
        member: MergeMember,
        fetch: Callable[[HandoverRequest], Any],
        on_over: Callable[[], object],
    ) -> None:
        self.merge: Merge | None = None  # The merge that is under way, or waits to be committed.
        self.error: Exception | None = None  # The latest error since the last commit.
        self._membership, self._member, self._fetch, self._on_over = membership, member, fetch, on_over
        self._group: MergeGroup | None = None
        self._threads: list[threading.Thread] = []

    def settle(self, record: RunRecord) -> Merge | None:
        """Return the merge that `record` commits, if any. Abort a merge that it withdraws."""
        merge = self.merge
        if merge is None or (record.plan is not None and record.plan.number == merge.plan.number):
            return None
        self.merge = None
        if record.committed == merge.plan.number:
            self.error = None
            return merge
        merge.group.abort()
        return None

    def take_part(self, record: RunRecord, beat: Heartbeat, offer: Offer | None) -> None:
        plan, group, elastic = record.plan, self._group, self._member.elastic
        assert plan is not None
        if self.merge is not None:
            if self.merge.group.is_overdue:  # Gloo itself tries to connect for five times its timeout
                self.merge.group.abort()
                self.error, beat.failed = RuntimeError("the replicas cannot connect"), plan.number
            return
        is_joining = plan.kind == Ask.JOIN and beat.token in plan.askers
        if is_joining and not record.outcome and record.step > plan.step:
            _log.warning(
                "No replica is left of the run that had reached step %d. It begins again at step %d.",
                *(record.step, plan.step),
            )
        # All members decide the same here. After a withdrawn plan, any of them may have aborted the group.
        follows_the_last = record.committed == plan.number - 1
        if group is None or plan.joiners or {*group.members} != {*plan.members} or not follows_the_last:
            group = self._group = MergeGroup(plan.members, beat.token, 3 * elastic.heartbeat_timeout)
        self.merge = Merge(plan, self._member, offer, group, self._fetch)
        thread = threading.Thread(target=self._run, args=(self.merge, beat), daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def close(self) -> None:
        if self.merge is not None and not isinstance(self.error, ReplicasDifferError):
            self.merge.group.abort()
        for thread in self._threads:  # A thread that woke up while Python exits would abort the process.
            thread.join(1.0)
        self.merge = self._group = None

    def _run(self, merge: Merge, beat: Heartbeat) -> None:
        try:
            with torch.no_grad():
                merge.group.connect(self._membership.client, merge.plan.number, self._member.elastic.address)
                merge.run(beat.step)
        except ReplicasDifferError as error:  # No abort, since the others may still be reading the reports.
            self.error = error
        except Exception as error:
            _log.debug("An exchange between replicas has failed.", exc_info=True)
            merge.group.abort()
            if merge is self.merge:
                self.error, beat.failed = RuntimeError(str(error)), merge.plan.number
        else:
            if merge is self.merge:
                beat.holds = merge.plan.number
        self._on_over()
