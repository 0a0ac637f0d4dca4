"""One member's part in one plan: it works out the result, and changes nothing. See Note [Merges]."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dp.comm.codecs import Segment
from lightning_dp.engine.paged_weights import checksum
from lightning_dp.replicas.elastic.ledger import Ask, Plan, Terms, slot_of
from lightning_dp.replicas.elastic.state import GlobalState, Offer, Tensors
from lightning_dp.replicas.elastic.team import Team
from lightning_dp.replicas.link import HOST
from lightning_dp.replicas.outer import Settings, squared_norm


class ReplicasDifferError(RuntimeError):
    pass


class Wish(NamedTuple):
    """What joiners need from the thread that trains."""

    tensors: list[str]
    training: bool


@dataclass
class Member:
    token: str
    settings: Settings
    terms: Terms
    description: list[str] = field(default_factory=list)
    """Of all that must be alike in the replicas."""
    state: GlobalState = field(default_factory=GlobalState)
    late: list[Offer] = field(default_factory=list)
    """Offers that have missed their round."""
    residuals: dict[str, Any] = field(default_factory=dict)


class Merge:
    def __init__(
        self, plan: Plan, member: Member, offer: Offer | None, team: Team, fetch: Callable[[Wish], Any]
    ) -> None:
        self.plan, self.team, self.offer = plan, team, offer
        self.member = replace(member, late=list(member.late))
        """Becomes what this member is if the plan is committed."""
        self.late = [] if plan.kind == Ask.LOOK else list(member.late)
        self.handover: dict[str, Any] | None = None
        self.bytes_sent = 0
        self._fetch = fetch
        self._is_joining = member.token in plan.joiners
        self._fresh = offer if member.token in plan.askers and plan.kind != Ask.JOIN else None

    def run(self, step: int) -> None:
        team = self.team
        before = team.bytes_sent + team.transport.traffic.bytes_sent
        reports = team.share_all(self._report(step))
        if self.plan.joiners:
            self._admit(reports)
        if self.plan.kind != Ask.JOIN:
            self._merge_weights(reports)
            self._merge_followers({token: report for token, report in reports.items() if report["fresh"]})
        self.bytes_sent = team.bytes_sent + team.transport.traffic.bytes_sent - before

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
            if self.plan.kind == Ask.JOIN:  # replicas that were seeded alike need no weights
                report["weights"] = [checksum(values) for values in member.state.weights.values()]
        return report

    # Joining

    def _admit(self, reports: Mapping[str, Any]) -> None:
        team, member, plan, source = self.team, self.member, self.plan, self.plan.askers[0]
        for joiner in plan.joiners:
            if reports[joiner]["description"] != reports[source]["description"]:
                raise _difference(reports, source, joiner, joiner == member.token or plan.kind == Ask.JOIN)
        usual, team.seconds = team.seconds, member.terms.timeout  # it takes as long as the model is large
        if member.token == source:
            self._hand_over(reports)
        elif self._is_joining:
            fields, self.handover = team.receive_tree(source)
            member.state = GlobalState(**{"weights": member.state.weights, **fields})
        team.share_all(None)
        team.seconds = usual

    def _hand_over(self, reports: Mapping[str, Any]) -> None:
        state, own = self.member.state, reports[self.member.token]
        theirs = [reports[joiner] for joiner in self.plan.joiners]
        untracked = (n for n in own["checksums"] if n not in state.followers and n not in state.weights)
        differing = [
            n for n in untracked if any(r["checksums"].get(n) != own["checksums"][n] for r in theirs)
        ]
        is_ahead = self.plan.kind != Ask.JOIN or any(report["step"] != own["step"] for report in theirs)
        handover = self._fetch(Wish(differing, is_ahead))
        for joiner, report in zip(self.plan.joiners, theirs, strict=True):
            fields = dict(vars(state))
            if "weights" in own and report["weights"] == own["weights"]:
                del fields["weights"]
            self.team.send_tree((fields, handover), joiner)

    # The outer optimizer's parameters

    def _merge_weights(self, reports: Mapping[str, Any]) -> None:
        member, kind, state = self.member, self.plan.kind, self.member.state
        offers = [offer for report in reports.values() for offer in report["offers"]]
        fresh = [report["fresh"] for report in reports.values() if report["fresh"]]
        work, replicas = sum(amount for amount, _ in offers), self.team.size() - len(self.plan.joiners)
        by_work = bool(work) and not member.terms.asynchronous
        total = work if by_work else len(self.plan.askers)
        if kind == Ask.STOP and member.terms.asynchronous:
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
        still = {name for name in frozen if not any(report["frozen"][name] for report in fresh)}
        state = state.moved({name: values for name, values in plain.items() if name not in still})
        if kind == Ask.ROUND and work and member.terms.asynchronous:
            state = state.after_arrival(delta, member.settings, replicas)
        elif kind == Ask.ROUND and work:
            spread = sum(amount * squares for amount, squares in offers) / work
            spread -= sum(squared_norm(values.view(-1)) for values in (*delta.values(), *plain.values()))
            state = replace(state.stepped(delta, member.settings), drift=math.sqrt(max(spread, 0.0)))
        member.state = state

    def _mean(self, weighted: Sequence[tuple[int, Offer]], total: int) -> Tensors:
        member, transport = self.member, self.team.transport
        codec = member.settings.codec if self.plan.kind == Ask.ROUND and self.team.size() > 1 else None
        means: Tensors = {}
        for flat, segments in _flats(member.state.weights):
            for weight, offer in weighted:
                for segment in (s for s in segments if weight and s.name in offer.deltas):
                    segment.within(flat).add_(
                        offer.deltas[segment.name], alpha=weight * self.team.size() / total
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
        if self.team.size() > 1 and flat.numel():
            self.team.transport.all_reduce(flat).wait()

    # Followers: the weighted mean of those that have changed, or, if they are integers, the busiest's

    def _merge_followers(self, reports: Mapping[str, Any]) -> None:
        member, team = self.member, self.team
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
                torch.mul(own[segment.name], shares[segment.name] * team.size(), out=segment.within(flat))
            self._average(flat)
            values |= {segment.name: segment.within(flat) for segment in segments}
        for source, some in copied.items():
            if source != member.token:
                values |= team.receive_tree(source)
                continue
            values |= (tree := {name: own[name] for name in some})
            for peer in team.peers:
                team.send_tree(tree, team.members[peer])
        thawed = dict.fromkeys(name for report in fresh.values() for name in report["thawed"])
        member.state = member.state.with_followers(values, thawed if self.plan.kind == Ask.ROUND else ())


def _flats(tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, list[Segment]]]:
    """A zeroed buffer for the tensors of each precision."""
    flats = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        alike = {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}
        *offsets, size = accumulate((tensor.numel() for tensor in alike.values()), initial=0)
        segments = [Segment(n, at, tuple(t.shape)) for (n, t), at in zip(alike.items(), offsets, strict=True)]
        flats.append((torch.zeros(size, dtype=dtype, device=HOST), segments))
    return flats


def _difference(reports: Mapping[str, Any], source: str, joiner: str, is_fatal: bool) -> RuntimeError:
    pairs = zip_longest(reports[source]["description"], reports[joiner]["description"], fillvalue="nothing")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return (ReplicasDifferError if is_fatal else RuntimeError)(
        f"The replicas have different settings or models: where replica {slot_of(source)} has {ours}, "
        f"replica {slot_of(joiner)} has {theirs}. Start all with the same script and arguments."
    )
