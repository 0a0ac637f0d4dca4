"""The side of a replica that trains: count steps, ask the keeper, and land its answers in the model.

The first rank has the keeper and the host copies. It decides, and tells its mates.

Carries tensors between a replica's model and the global state, which its first rank has on the host.

How fast a replica trains, and so how many steps its asynchronous round has.

All ranks of a replica wait for the keeper's answer, and meanwhile fetch what a joiner needs.
"""

import math
import queue
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import nn

from lightning_dp.comm.control import Op
from lightning_dp.comm.transport import Traffic
from lightning_dp.diloco.elastic.coordinator import Answer, Coordinator
from lightning_dp.diloco.elastic.membership import Ask, ElasticSettings, slot_of
from lightning_dp.diloco.elastic.merge import Wish
from lightning_dp.diloco.groups import HOST
from lightning_dp.diloco.outer import GlobalState, Offer, RoundSettings, Tensors, squared_norm
from lightning_dp.diloco.rounds import Replacements, warn_of_rejection
from lightning_dp.diloco.weights import ReplicaWeights, follower_checksums
from lightning_dp.engine.registry import describe


class Training(Protocol):
    """What the rounds need of the loop. All ranks of the replica make the same calls."""

    def capture(self) -> Any:
        """The inner optimizer's state and the like, for a joiner, on the first rank."""

    def on_joined(self, captured: Any) -> None: ...

    def on_diverged(self) -> None: ...

    def on_news(self, news: "News") -> None: ...


@dataclass
class News:
    """What all ranks of the replica know after an answer."""

    step: int = 0
    global_step: int = 0
    """Where the run is. A replica that is behind skips the steps up to there."""
    replicas: int = 1
    is_writer: bool = False
    drift: float = 0.0
    outcome: str = ""
    exit: tuple[str, str] | None = None


class ElasticRounds:
    def __init__(
        self,
        weights: ReplicaWeights,
        settings: RoundSettings,
        elastic: ElasticSettings,
        traffic: Traffic,
        training: Training,
    ) -> None:
        self.weights, self.traffic = weights, traffic
        self.coordinator: Coordinator | None = None
        self.clock = self.work = 0
        self.news = News()
        self.is_started = self.has_joined = False
        self._resumed: Mapping[str, Any] = {}
        """The outer optimizer's state from a checkpoint."""
        self._settings, self._elastic, self._training, self._control = (
            settings,
            elastic,
            training,
            weights.control,
        )
        self.model = Mirror(weights)
        self._shown: Tensors | None = None
        self._steps, self._pace = 0, Pace(settings.sync_every)

    @property
    def is_behind(self) -> bool:
        return self.clock < self.news.step

    @property
    def is_over(self) -> bool:
        return bool(self.news.outcome or self.news.exit)

    def start(self, clock: int, global_step: int, description: list[str]) -> None:
        self.clock, self.is_started = clock, True
        self.report_progress(global_step)
        parameters = self.model.begin(self._resumed)
        if self.coordinator is not None:
            self.coordinator.member.description, self.coordinator.member.state = (
                description + parameters,
                self.model.base,
            )
        self._resumed = {}
        self.has_joined = self.attend(Ask.JOIN)

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Call it before `start`. The round begins anew, from the model's weights."""
        self._resumed, self.clock = saved, saved["ranks"][0]["clock"] if saved else 0

    def report_progress(self, global_step: int) -> None:
        if self.coordinator is not None:
            self.coordinator.beat.step, self.coordinator.beat.global_step = self.clock, global_step

    def note_batch(self, has_learnt: bool) -> None:
        self.work, self._shown = self.work + has_learnt, None

    def tick(self, global_step: int, seconds: float) -> bool:
        """Call it after each inner step. Returns whether the replica has taken the global weights."""
        self.clock, self._steps = self.clock + 1, self._steps + 1
        self.report_progress(global_step)
        if self.coordinator is not None:
            self.coordinator.beat.speed = self._pace.after_step(seconds)
        has_landed = False
        while ask := Ask(self.agree(self._due())):
            has_landed |= self.attend(ask)
        return has_landed

    def agree(self, choice: int) -> int:
        """The first rank's."""
        return self._control.negotiate(Op.SYNC_BUFFERS, detail=choice)[0].detail

    def outer_state(self) -> dict[str, Any]:
        state = self.model.base if self.coordinator is None else self.coordinator.member.state
        return {"momentum": state.momentum, "pending": state.pending, "arrivals": state.arrivals}

    def view(self) -> Replacements:
        """Show the global model. Until the next batch, another look asks nobody."""
        has_worked = any(
            request.detail for request in self._control.negotiate(Op.SYNC_BUFFERS, detail=self.work)
        )
        if has_worked and self._shown is None and not self.is_over:
            self.attend(Ask.LOOK)
        view, shown = Replacements(self.weights), self._shown or {}
        with self.weights.opened():
            for name in self._control.share([name for name in shown if name in self.weights.tensors]):
                own = self.model.read([name]).get(name)
                view.replace(name, 0, own, None if own is None else shown[name].clone())
        return view

    def attend(self, ask: Ask) -> bool:
        """Returns whether the replica has taken the global weights."""
        start, coordinator, control = time.perf_counter(), self.coordinator, self._control
        offer = self._offer(ask)
        if coordinator is not None:
            coordinator.ask(ask, offer)
        answer = await_answer(coordinator, self.model, self._training.capture)
        lands, has_joined, news = control.share(
            answer and (answer.lands, bool(answer.handover), self._news(answer))
        )
        self.news, self._shown = News(**news), {}
        if lands:
            handed = answer.handover["tensors"] if answer and answer.handover else {}
            self.model.land(answer.state if answer else None, handed, offer)
            self.work = self._steps = 0
        elif answer is not None and answer.shown is not None:
            changed = {
                n: t for n, t in answer.shown.followers.items() if t is not self.model.base.followers.get(n)
            }
            self._shown = answer.shown.weights | changed
        self._training.on_news(self.news)
        if has_joined:
            self._training.on_joined(answer and answer.handover and answer.handover["training"])
        self.traffic.seconds_blocked += time.perf_counter() - start
        return lands

    def _due(self) -> Ask:
        coordinator, period = self.coordinator, self._settings.sync_every
        if coordinator is None or self.news.exit:
            return Ask.NOTHING
        if self.news.outcome:  # steps that it takes on its way to the end must not count
            return Ask.ANSWER if self._steps else Ask.NOTHING
        if coordinator.exit or coordinator.record.calling or not coordinator.is_member:
            return Ask.ANSWER
        if self._elastic.asynchronous:
            others = [
                beat.speed
                for beat in coordinator.membership.living().values()
                if beat.token != coordinator.token
            ]
            is_due = self._steps >= steps_in_round(period, coordinator.beat.speed, others)
        else:
            is_due = self.clock % period == 0 and self.clock > self.news.step
            is_due |= coordinator.member.state.rounds != self.model.base.rounds
        return Ask.ROUND if is_due else Ask.LEAVE if coordinator.signal() else Ask.NOTHING

    def _offer(self, ask: Ask) -> Offer:
        offer = self.model.offer(ask, self.work)
        if self._control.share(math.isfinite(offer.squares)):
            return offer
        if self.coordinator is not None:
            warn_of_rejection(
                [slot_of(self.coordinator.token)], self.clock, "They restart from the global weights."
            )
        if ask != Ask.LOOK:
            self._training.on_diverged()
        return Offer(offer.rounds, checksums=offer.checksums, frozen=dict.fromkeys(offer.frozen, False))

    def _news(self, answer: Answer) -> dict[str, Any]:
        assert self.coordinator is not None
        record, exit_ = answer.record, answer.exit
        news = replace(self.news, outcome=record.outcome, exit=exit_)
        if exit_ is None:
            news.replicas, news.is_writer = len(record.members), record.members[0] == self.coordinator.token
        if answer.lands:
            news.step, news.global_step, news.drift = record.step, record.global_step, answer.state.drift
        return vars(news)


class Mirror:
    """All ranks of the replica make the same calls."""

    def __init__(self, weights: ReplicaWeights) -> None:
        self.weights = weights
        self.base = GlobalState()
        """What the replica took last."""
        self.stepped: list[str] = []
        """The names of the outer optimizer's parameters."""
        self._checksums: dict[str, int] = {}
        """Of the followers, as the replica took them."""

    def begin(self, resumed: Mapping[str, Any]) -> list[str]:
        """Make the model the base, with a checkpoint's outer state. Returns the parameters' descriptions."""
        weights = self.weights
        with weights.opened():
            tensors = {n: t for n, t in weights.tensors.items() if n not in weights.derived}
            self.stepped = [name for name in tensors if weights.is_trained(name)]
            buffers = [
                n for n in self._followers() if n in tensors and not isinstance(tensors[n], nn.Parameter)
            ]
            self.base = GlobalState(self.read(self.stepped), self.read(buffers))
            self._checksums = follower_checksums(weights, self._followers())
        momentum, pending = (self._fitting(resumed.get(kind, {})) for kind in ("momentum", "pending"))
        self.base = replace(
            self.base, momentum=momentum, pending=pending, arrivals=resumed.get("arrivals", 0)
        )
        return [describe(name, t) for name, t in tensors.items() if isinstance(t, nn.Parameter)]

    def offer(self, ask: Ask, work: int) -> Offer:
        """`work` is this rank's."""
        weights, control = self.weights, self.weights.control
        with weights.opened():
            offer = Offer(self.base.rounds, sum(control.share_all(work)))
            if ask == Ask.JOIN:
                return replace(offer, checksums=self._checksums)
            offer.checksums = follower_checksums(weights, self._followers())
            offer.thawed = [name for name in self._followers() if weights.is_trained(name)]
            changed = [
                n
                for n, value in offer.checksums.items()
                if value != self._checksums.get(n) or n in offer.thawed
            ]
            changed = control.share([n for n in changed if ask != Ask.ROUND or n not in weights.derived])
            offer.followers = {n: t for n, t in self.read(changed).items() if not t.isnan().any()}
            local = self.read(self.stepped)
        for name, values in local.items():
            if values.shape != self.base.weights[name].shape:
                raise RuntimeError(f"Parameter '{name}' changed its shape during training.")
            offer.deltas[name] = delta = torch.sub(self.base.weights[name], values, out=values)
            offer.squares += squared_norm(delta.view(-1))
            if not weights.is_trained(name):
                offer.frozen[name] = bool(delta.any())
        return offer if offer.work or offer.squares else replace(offer, deltas={})

    def land(self, state: GlobalState | None, handed: Tensors, offer: Offer) -> None:
        """Write `state`, which only the first rank has, and what a peer has `handed` to a joiner."""
        weights, values = self.weights, dict(handed)
        if state is not None:
            for name, tensor in state.followers.items():
                has_changed = offer.checksums.get(name) != self._checksums.get(name)
                if has_changed or tensor is not self.base.followers.get(name):
                    values[name] = tensor
            values |= state.weights
            self.base = state
        with weights.opened():
            names, self.stepped = weights.control.share((list(values), list(self.base.weights)))
            for name in (name for name in names if name in weights.tensors):
                weights.write(name, values.get(name))
            self._checksums |= follower_checksums(weights, filter(set(names).__contains__, self._followers()))

    def _followers(self) -> list[str]:
        stepped = set(self.stepped)
        return [name for name in self.weights.tensors if name not in stepped]

    def read(self, names: Iterable[str]) -> Tensors:
        read = ((name, self.weights.read(name)) for name in names)
        contiguous = torch.contiguous_format
        return {n: t.to(HOST, copy=True, memory_format=contiguous) for n, t in read if t is not None}

    def _fitting(self, saved: Mapping[str, Any]) -> Tensors:
        alike = ((n, t) for n, t in self.base.weights.items() if n in saved and saved[n].shape == t.shape)
        return {name: saved[name].to(HOST, like.dtype, copy=True) for name, like in alike}


_STEPS_TO_AVERAGE = 20


class Pace:
    def __init__(self, period: int) -> None:
        self._decay = 1 - 1 / max(period, _STEPS_TO_AVERAGE)
        self._recent: tuple[float, float] | None = None
        """Steps and their seconds. None in the first step, which is slow."""

    def after_step(self, seconds: float) -> float:
        """Steps a second, or 0 while that is not known."""
        if self._recent is None:
            self._recent = (0.0, 0.0)
            return 0.0
        steps, total = self._recent
        self._recent = steps, total = steps * self._decay + 1, total * self._decay + seconds
        return steps / total


def steps_in_round(period: int, speed: float, others: Iterable[float]) -> int:
    """So that all replicas' rounds take as long as the fastest one's. A speed of 0 is not yet known."""
    return max(1, math.floor(period * (speed / max([speed, *others])))) if speed else period


_SECONDS_BETWEEN_NEWS = 1.0


def await_answer(coordinator: Coordinator | None, model: Mirror, capture: Callable[[], Any]) -> Answer | None:
    """The mates hear from the first rank every second, so that their wait has no limit of its own."""
    control = model.weights.control
    while True:
        reply: Any = None
        if coordinator is not None:
            with suppress(queue.Empty):
                reply = coordinator.replies.get(timeout=_SECONDS_BETWEEN_NEWS)
        control.negotiate(Op.SYNC_BUFFERS)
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
