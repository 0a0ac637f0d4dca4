"""The side of a replica that trains: count steps, ask the keeper, and land its answers in the model.

The first rank has the keeper and the host copies. It decides, and tells its mates.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lightning_dp.comm.control import Intent
from lightning_dp.comm.transport import Traffic
from lightning_dp.replicas.elastic.keeper import Answer, Keeper
from lightning_dp.replicas.elastic.ledger import Ask, Terms, slot_of
from lightning_dp.replicas.elastic.mirror import Mirror
from lightning_dp.replicas.elastic.pace import Pace, steps_in_round
from lightning_dp.replicas.elastic.state import Offer, Tensors
from lightning_dp.replicas.elastic.waiting import await_answer
from lightning_dp.replicas.global_view import Replacements
from lightning_dp.replicas.outer import Settings
from lightning_dp.replicas.rounds import warn_of_rejection
from lightning_dp.replicas.weights import ReplicaWeights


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
        settings: Settings,
        terms: Terms,
        traffic: Traffic,
        training: Training,
    ) -> None:
        self.weights, self.traffic = weights, traffic
        self.keeper: Keeper | None = None
        self.clock = self.work = 0
        self.news = News()
        self.is_started = self.has_joined = False
        self._resumed: Mapping[str, Any] = {}
        """The outer optimizer's state from a checkpoint."""
        self._settings, self._terms, self._training, self._control = (
            settings,
            terms,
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
        if self.keeper is not None:
            self.keeper.member.description, self.keeper.member.state = (
                description + parameters,
                self.model.base,
            )
        self._resumed = {}
        self.has_joined = self.attend(Ask.JOIN)

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Call it before `start`. The round begins anew, from the model's weights."""
        self._resumed, self.clock = saved, saved["ranks"][0]["clock"] if saved else 0

    def report_progress(self, global_step: int) -> None:
        if self.keeper is not None:
            self.keeper.beat.step, self.keeper.beat.global_step = self.clock, global_step

    def note_batch(self, has_learnt: bool) -> None:
        self.work, self._shown = self.work + has_learnt, None

    def tick(self, global_step: int, seconds: float) -> bool:
        """Call it after each inner step. Returns whether the replica has taken the global weights."""
        self.clock, self._steps = self.clock + 1, self._steps + 1
        self.report_progress(global_step)
        if self.keeper is not None:
            self.keeper.beat.speed = self._pace.after_step(seconds)
        has_landed = False
        while ask := Ask(self.agree(self._due())):
            has_landed |= self.attend(ask)
        return has_landed

    def agree(self, choice: int) -> int:
        """The first rank's."""
        return self._control.meet(Intent.SYNC_BUFFERS, detail=choice)[0].detail

    def outer_state(self) -> dict[str, Any]:
        state = self.model.base if self.keeper is None else self.keeper.member.state
        return {"momentum": state.momentum, "pending": state.pending, "arrivals": state.arrivals}

    def view(self) -> Replacements:
        """Show the global model. Until the next batch, another look asks nobody."""
        has_worked = any(
            request.detail for request in self._control.meet(Intent.SYNC_BUFFERS, detail=self.work)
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
        start, keeper, control = time.perf_counter(), self.keeper, self._control
        offer = self._offer(ask)
        if keeper is not None:
            keeper.ask(ask, offer)
        answer = await_answer(keeper, self.model, self._training.capture)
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
        keeper, period = self.keeper, self._settings.sync_every
        if keeper is None or self.news.exit:
            return Ask.NOTHING
        if self.news.outcome:  # steps that it takes on its way to the end must not count
            return Ask.ANSWER if self._steps else Ask.NOTHING
        if keeper.exit or keeper.record.calling or not keeper.is_member:
            return Ask.ANSWER
        if self._terms.asynchronous:
            others = [beat.speed for beat in keeper.roll.living().values() if beat.token != keeper.token]
            is_due = self._steps >= steps_in_round(period, keeper.beat.speed, others)
        else:
            is_due = self.clock % period == 0 and self.clock > self.news.step
            is_due |= keeper.member.state.rounds != self.model.base.rounds
        return Ask.ROUND if is_due else Ask.LEAVE if keeper.signal() else Ask.NOTHING

    def _offer(self, ask: Ask) -> Offer:
        offer = self.model.offer(ask, self.work)
        if self._control.share(math.isfinite(offer.squares)):
            return offer
        if self.keeper is not None:
            warn_of_rejection(
                [slot_of(self.keeper.token)], self.clock, "They restart from the global weights."
            )
        if ask != Ask.LOOK:
            self._training.on_diverged()
        return Offer(offer.rounds, checksums=offer.checksums, frozen=dict.fromkeys(offer.frozen, False))

    def _news(self, answer: Answer) -> dict[str, Any]:
        assert self.keeper is not None
        record, exit_ = answer.record, answer.exit
        news = replace(self.news, outcome=record.outcome, exit=exit_)
        if exit_ is None:
            news.replicas, news.is_writer = len(record.members), record.members[0] == self.keeper.token
        if answer.lands:
            news.step, news.global_step, news.drift = record.step, record.global_step, answer.state.drift
        return vars(news)
