"""The training thread's side of an elastic replica: count steps, ask the coordinator, and apply its answers.

Only the replica's first rank has the coordinator and the host copies. It decides, and tells the other ranks.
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
from lightning_dp.diloco.elastic.merge import HandoverRequest
from lightning_dp.diloco.groups import HOST
from lightning_dp.diloco.outer import GlobalState, Offer, RoundSettings, Tensors, squared_norm
from lightning_dp.diloco.rounds import TemporaryWeights, warn_of_rejection
from lightning_dp.diloco.weights import ReplicaWeights, follower_checksums
from lightning_dp.engine.registry import describe

_STEPS_TO_AVERAGE = 20
_SECONDS_BETWEEN_REPORTS = 1.0


@dataclass
class RunStatus:
    """The state of the run, which all ranks of the replica know after each answer of the coordinator."""

    step: int = 0  # A replica that is behind skips its steps up to this one.
    global_step: int = 0
    replicas: int = 1
    is_writer: bool = False
    drift: float = 0.0
    outcome: str = ""
    exit: tuple[str, str] | None = None


class TrainingHooks(Protocol):
    """What the rounds need from the fit loop. All ranks of the replica make the same calls."""

    def capture(self) -> Any:
        """Return what a joiner needs, such as the inner optimizer's state, on the first rank."""

    def on_joined(self, captured: Any) -> None: ...

    def on_diverged(self) -> None: ...

    def on_status(self, status: RunStatus) -> None: ...


class ElasticRounds:
    """Runs the outer loop of an elastic replica. All ranks of the replica make the same calls.

    The fit loop calls `start`, then `tick` after each inner step, and `view` to evaluate or save.
    """

    def __init__(
        self,
        weights: ReplicaWeights,
        settings: RoundSettings,
        elastic: ElasticSettings,
        traffic: Traffic,
        training: TrainingHooks,
    ) -> None:
        self.weights, self.traffic = weights, traffic
        self.coordinator: Coordinator | None = None
        self.clock = self.work = 0
        self.status = RunStatus()
        self.is_started = self.has_joined = False
        self._resumed: Mapping[str, Any] = {}  # The outer optimizer's state from a checkpoint.
        self._settings, self._elastic = settings, elastic
        self._training, self._control = training, weights.control
        self.model = ModelMirror(weights)
        self._shown: Tensors | None = None
        self._steps, self._speed = 0, SpeedMeter(settings.sync_every)

    @property
    def is_behind(self) -> bool:
        return self.clock < self.status.step

    @property
    def is_over(self) -> bool:
        return bool(self.status.outcome or self.status.exit)

    def start(self, clock: int, global_step: int, description: list[str]) -> None:
        self.clock, self.is_started = clock, True
        self.report_progress(global_step)
        parameters = self.model.begin(self._resumed)
        if self.coordinator is not None:
            self.coordinator.member.description = description + parameters
            self.coordinator.member.state = self.model.base
        self._resumed = {}
        self.has_joined = self.ask_and_wait(Ask.JOIN)

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Call it before `start`. The round begins anew, from the model's weights."""
        self._resumed, self.clock = saved, saved["ranks"][0]["clock"] if saved else 0

    def report_progress(self, global_step: int) -> None:
        if self.coordinator is not None:
            self.coordinator.heartbeat.step, self.coordinator.heartbeat.global_step = self.clock, global_step

    def note_batch(self, has_learnt: bool) -> None:
        self.work, self._shown = self.work + has_learnt, None

    def tick(self, global_step: int, seconds: float) -> bool:
        """Count an inner step, and return whether the replica has taken the global weights."""
        self.clock, self._steps = self.clock + 1, self._steps + 1
        self.report_progress(global_step)
        if self.coordinator is not None:
            self.coordinator.heartbeat.speed = self._speed.after_step(seconds)
        has_applied = False
        while ask := Ask(self.agree(self._due())):
            has_applied |= self.ask_and_wait(ask)
        return has_applied

    def agree(self, choice: int) -> int:
        """Return the first rank's `choice` on all ranks of the replica."""
        return self._control.negotiate(Op.SYNC_BUFFERS, detail=choice)[0].detail

    def outer_state(self) -> dict[str, Any]:
        state = self.model.base if self.coordinator is None else self.coordinator.member.state
        return {"momentum": state.momentum, "pending": state.pending, "arrivals": state.arrivals}

    def view(self) -> TemporaryWeights:
        """Put the global model in the replica's place. Until the next batch, another view needs no merge."""
        requests = self._control.negotiate(Op.SYNC_BUFFERS, detail=self.work)
        has_worked = any(request.detail for request in requests)
        if has_worked and self._shown is None and not self.is_over:
            self.ask_and_wait(Ask.VIEW)
        view, shown = TemporaryWeights(self.weights), self._shown or {}
        with self.weights.opened():
            for name in self._control.share([name for name in shown if name in self.weights.tensors]):
                own = self.model.read([name]).get(name)
                view.replace(name, 0, own, None if own is None else shown[name].clone())
        return view

    def ask_and_wait(self, ask: Ask) -> bool:
        """Ask the coordinator and wait for it. Return whether the replica has taken the global weights."""
        start, coordinator, control = time.perf_counter(), self.coordinator, self._control
        offer = self._offer(ask)
        if coordinator is not None:
            coordinator.ask(ask, offer)
        answer = await_answer(coordinator, self.model, self._training.capture)
        is_applied, has_joined, status = control.share(
            answer and (answer.is_applied, bool(answer.handover), self._status_after(answer))
        )
        self.status, self._shown = RunStatus(**status), {}
        if is_applied:
            handed = answer.handover["tensors"] if answer and answer.handover else {}
            self.model.write_to_model(answer.state if answer else None, handed, offer)
            self.work = self._steps = 0
        elif answer is not None and answer.shown is not None:
            changed = {
                n: t for n, t in answer.shown.followers.items() if t is not self.model.base.followers.get(n)
            }
            self._shown = answer.shown.weights | changed
        self._training.on_status(self.status)
        if has_joined:
            self._training.on_joined(answer and answer.handover and answer.handover["training"])
        self.traffic.seconds_blocked += time.perf_counter() - start
        return is_applied

    def _due(self) -> Ask:
        coordinator, period = self.coordinator, self._settings.sync_every
        if coordinator is None or self.status.exit:
            return Ask.NOTHING
        if self.status.outcome:  # Steps that the replica takes on its way to the end must not count.
            return Ask.ANSWER if self._steps else Ask.NOTHING
        if coordinator.exit or coordinator.record.calling or not coordinator.is_member:
            return Ask.ANSWER
        if self._elastic.asynchronous:
            living = coordinator.membership.living().values()
            others = [beat.speed for beat in living if beat.token != coordinator.token]
            is_due = self._steps >= steps_in_round(period, coordinator.heartbeat.speed, others)
        else:
            is_due = self.clock % period == 0 and self.clock > self.status.step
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
        if ask != Ask.VIEW:
            self._training.on_diverged()
        return Offer(offer.rounds, checksums=offer.checksums, frozen=dict.fromkeys(offer.frozen, False))

    def _status_after(self, answer: Answer) -> dict[str, Any]:
        assert self.coordinator is not None
        record, exit_ = answer.record, answer.exit
        status = replace(self.status, outcome=record.outcome, exit=exit_)
        if exit_ is None:
            status.replicas = len(record.members)
            status.is_writer = record.members[0] == self.coordinator.token
        if answer.is_applied:
            status.step, status.global_step = record.step, record.global_step
            status.drift = answer.state.drift
        return vars(status)


class ModelMirror:
    """Copies tensors between the model and the global state. All ranks of the replica make the same calls."""

    def __init__(self, weights: ReplicaWeights) -> None:
        self.weights = weights
        self.base = GlobalState()  # The global state that the replica took last.
        self.stepped: list[str] = []  # The names of the outer optimizer's parameters.
        self._checksums: dict[str, int] = {}  # The followers' checksums when the replica took them.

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
        arrivals = resumed.get("arrivals", 0)
        self.base = replace(self.base, momentum=momentum, pending=pending, arrivals=arrivals)
        return [describe(name, t) for name, t in tensors.items() if isinstance(t, nn.Parameter)]

    def offer(self, ask: Ask, work: int) -> Offer:
        """Measure the replica's progress since `base`. `work` counts the batches of this rank alone."""
        weights, control = self.weights, self.weights.control
        with weights.opened():
            offer = Offer(self.base.rounds, sum(control.share_all(work)))
            if ask == Ask.JOIN:
                return replace(offer, checksums=self._checksums)
            offer.checksums = follower_checksums(weights, self._followers())
            offer.thawed = [name for name in self._followers() if weights.is_trained(name)]
            known, thawed = self._checksums, offer.thawed
            changed = [n for n, value in offer.checksums.items() if value != known.get(n) or n in thawed]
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

    def write_to_model(self, state: GlobalState | None, handed: Tensors, offer: Offer) -> None:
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
        matching = ((n, t) for n, t in self.base.weights.items() if n in saved and saved[n].shape == t.shape)
        return {name: saved[name].to(HOST, like.dtype, copy=True) for name, like in matching}


class SpeedMeter:
    """Estimates how fast a replica trains, which decides how many steps its asynchronous round has."""

    def __init__(self, period: int) -> None:
        self._decay = 1 - 1 / max(period, _STEPS_TO_AVERAGE)
        self._recent: tuple[float, float] | None = None
        """Decayed sums of steps and of their seconds. The first step is slow, and is left out."""

    def after_step(self, seconds: float) -> float:
        """Return the steps per second, or 0 while that is not known."""
        if self._recent is None:
            self._recent = (0.0, 0.0)
            return 0.0
        steps, total = self._recent
        self._recent = steps, total = steps * self._decay + 1, total * self._decay + seconds
        return steps / total


def steps_in_round(period: int, speed: float, others: Iterable[float]) -> int:
    """Shorten a round, so that it takes as long as the fastest replica's. A speed of 0 means unknown."""
    return max(1, math.floor(period * (speed / max([speed, *others])))) if speed else period


def await_answer(
    coordinator: Coordinator | None, model: ModelMirror, capture: Callable[[], Any]
) -> Answer | None:
    """Wait for the coordinator's answer on all ranks, and meanwhile fetch what a joiner needs.

    The first rank reports to the others every second, so that their wait does not time out.
    """
    control = model.weights.control
    while True:
        reply: Any = None
        if coordinator is not None:
            with suppress(queue.Empty):
                reply = coordinator.replies.get(timeout=_SECONDS_BETWEEN_REPORTS)
        control.negotiate(Op.SYNC_BUFFERS)
        is_answer, request = control.share((isinstance(reply, Answer), isinstance(reply, tuple) and reply[0]))
        if is_answer:
            return reply
        if request:
            handover = _collect_handover(HandoverRequest(*request), model, capture)
            if reply is not None:
                reply[1].set_result(handover)


def _collect_handover(
    request: HandoverRequest, model: ModelMirror, capture: Callable[[], Any]
) -> dict[str, Any]:
    with model.weights.opened():
        tensors = model.read(request.tensors)
    return {"tensors": tensors, "training": capture() if request.training else None}
