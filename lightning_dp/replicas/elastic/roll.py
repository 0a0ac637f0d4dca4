"""One replica's view of the store: the record, the others' beats, and who is alive."""

import json
import time
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from lightning_dp.replicas.elastic.ledger import Beat, Record, slot_of, spell
from lightning_dp.replicas.elastic.store import Line

PREFIX = "lightning_dp/elastic/"
_OUTCOME = "lightning_dp/outcome"
_RECORD, _NOTES, _JOB = PREFIX + "record", PREFIX + "notes", PREFIX + "job"
_BLANK = "{}"


def beat_keys(slots: int) -> list[str]:
    return [f"{PREFIX}beat/{slot}" for slot in range(slots)]


class Roll:
    """A replica is alive while its beat changes, so no two hosts' clocks are compared."""

    def __init__(self, line: Line, slots: int, heartbeat_timeout: float) -> None:
        self.line, self.slots = line, slots
        self.record = Record()
        self.beats: dict[str, Beat] = {}
        self.pulsing: set[str] = set()
        """Those whose beats have been seen to change. Another may be left from an earlier job."""
        self.dead: set[str] = set()
        """Known to be by other means, until they beat again."""
        self.now = 0.0
        """Counts only time in which this process ran and the store answered."""
        self._timeout, self._pulse_seconds = heartbeat_timeout, min(heartbeat_timeout / 20, 0.5)
        self._keys = [_RECORD, *beat_keys(slots), _JOB, _NOTES]  # in this order, since reads are not atomic
        self._texts = [""] * len(self._keys)
        self._heard = [0.0] * slots
        self._by_slot = [Beat() for _ in range(slots)]
        self._read_at = self._written_at = time.monotonic()
        self._written = Beat()
        self._prepared: dist.Store | None = None

    def read(self) -> None:
        texts = [value.decode() for value in self.line.call(self._read)]
        now = time.monotonic()
        self.now, self._read_at = self.now + min(now - self._read_at, self._timeout / 8), now
        old, self._texts = self._texts, texts
        if texts[0] != old[0]:
            self.record = Record.parse(texts[0])
        for slot, (text, before) in enumerate(zip(texts[1:-2], old[1:-2], strict=True)):
            if text != before:
                self._by_slot[slot], self._heard[slot] = Beat(**json.loads(text)), self.now
                self.dead.discard(self._by_slot[slot].token)
                if before:
                    self.pulsing.add(self._by_slot[slot].token)
        self.beats = {beat.token: beat for beat in self._by_slot if beat.token}

    def silent(self) -> list[Beat]:
        """Those that count as alive, but have missed a pulse."""
        living = self.living().values()
        return [
            beat for beat in living if self.now - self._heard[slot_of(beat.token)] > 2 * self._pulse_seconds
        ]

    def is_alive(self, token: str) -> bool:
        beat = self.beats.get(token)
        if beat is None or beat.gone or token in self.dead:
            return False
        return self.now - self._heard[slot_of(token)] <= self._timeout

    def living(self) -> dict[str, Beat]:
        return {token: beat for token, beat in self.beats.items() if self.is_alive(token)}

    def write(self, beat: Beat) -> None:
        """News goes out at once, and progress with the next pulse."""
        old, now = self._written, time.monotonic()
        same = replace(beat, pulse=old.pulse, step=old.step, global_step=old.global_step, speed=old.speed)
        if same != old or now - self._written_at > self._pulse_seconds:
            new = replace(beat, pulse=old.pulse + 1)
            self.line.call(lambda store: store.set(self._keys[1 + slot_of(new.token)], spell(new)))
            self._written, self._written_at = new, now

    def amend(self, record: Record) -> None:
        """Unless another replica has been quicker."""
        old = self._texts[0]
        self.line.call(lambda store: store.compare_set(_RECORD, old, spell(record)))

    @property
    def job(self) -> str:
        """The last named job that has claimed the store."""
        return "" if self._texts[-2] == _BLANK else self._texts[-2]

    def claim_for(self, job: str) -> None:
        """Unless another has been quicker."""
        old = self._texts[-2]
        self.line.call(lambda store: store.compare_set(_JOB, old, job))

    def post_notes(self, run: str, notes: Any) -> None:
        self.line.call(lambda store: store.set(_NOTES, json.dumps({run: notes}, default=str)))

    def notes_of(self, run: str) -> Any:
        return json.loads(self._texts[-1] or _BLANK).get(run)

    def tell_launcher(self, outcome: str) -> None:
        """With no outcome, a new run has begun."""
        self.line.call(lambda store: store.set(_OUTCOME, outcome) if outcome else store.delete_key(_OUTCOME))

    def tell_of_ending(self, incarnation: str) -> None:
        """The launcher waits for this process from now on, however long its script goes on."""
        self.line.call(lambda store: store.set(f"lightning_dp/ended/{incarnation}", "1"))

    def _read(self, store: Any) -> list[bytes]:
        if store is not self._prepared:  # a read of a missing key would wait
            for key in self._keys:
                store.compare_set(key, "", _BLANK)
            self._prepared = store
        return store.multi_get(self._keys)
