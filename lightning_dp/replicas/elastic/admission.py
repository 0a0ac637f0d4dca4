"""Before a replica writes to the store, it makes sure that no other job is running there.

What a job that has ended left in the store looks the same at first. Only heartbeats that change tell them
apart, so the replica waits until each one in its way has either changed or counts as dead.
"""

import os
import socket
import sys
import zlib
from contextlib import suppress

from lightning_dp.replicas.elastic.door import Door
from lightning_dp.replicas.elastic.ledger import Beat, slot_of
from lightning_dp.replicas.elastic.roll import Roll

_SECONDS_FROM_CLAIM_TO_HEARTBEAT = 2.0
_WAY_OUT = (
    "Give each job a `MASTER_PORT` or a `LIGHTNING_DP_STORE` of its own. The running job is not affected."
)


def command_checksum() -> int:
    return zlib.crc32(repr([*map(os.path.basename, sys.argv[:1]), *sys.argv[1:]]).encode())


def named_job(name: str) -> str:
    return f"'{name}'"


def launched_job(process: str) -> str:
    return f"on {socket.gethostname()} under process {process}"


def _is_launcher_alive(job: str) -> bool:
    """A job has no heartbeats between two calls of `fit`."""
    if job.startswith(launched_job("")):
        with suppress(OSError):
            os.kill(int(job.rpartition(" ")[2]), 0)
            return True
    return False


class Admission:
    def __init__(self, roll: Roll, door: Door, beat: Beat) -> None:
        self.refusal = ""
        self._roll, self._door, self._beat = roll, door, beat
        self._is_granted = False
        self._claim = ("", 0.0)
        """The job that the store is claimed for, and when this replica first saw that."""

    def is_granted(self) -> bool:
        """Ask after each read of the store, until it is or there is a `refusal`."""
        if self._is_granted:
            return True
        roll, job = self._roll, self._beat.job
        rivals, reason = self._rivals()
        if any(rival.token in roll.pulsing for rival in rivals):
            self.refusal = f"{reason} {_WAY_OUT}"
        elif job and roll.job != job and _is_launcher_alive(roll.job):
            self.refusal = f"Another job, which is {roll.job}, is using this job's store. {_WAY_OUT}"
        elif rivals:
            self._door.look_after(rivals, roll.dead)
        elif job and roll.job != job:
            self._claim_the_store()
        else:
            self._is_granted = True
        return self._is_granted

    def _rivals(self) -> tuple[list[Beat], str]:
        roll, own, slot = self._roll, self._beat, slot_of(self._beat.token)
        living = list(roll.living().values())
        has_a_name = any(beat.job.startswith("'") for beat in living)  # which all its ranks must then have
        if roll.job != own.job and (own.job or has_a_name):
            other = next((f", which is {beat.job}," for beat in living if beat.job), "")
            return living, f"Another job{other} is using this job's store."
        before = next((beat for beat in roll.beats.values() if slot_of(beat.token) == slot), None)
        if before in living:
            return [before], f"Replica {slot} is running already, so this process belongs to another job."
        if before is not None and before.run and before.command != own.command and not own.job:
            return [beat for beat in living if beat.run == before.run], (
                f"Replica {slot} of the job at this store had another script or other command-line "
                "arguments, so this process belongs to another job. If it does not, "
                "give all replicas one name in `LIGHTNING_DP_JOB`."
            )
        return [], ""

    def _claim_the_store(self) -> None:
        roll = self._roll
        if self._claim[0] != roll.job:
            self._claim = (roll.job, roll.now)
        may_be_starting = roll.job and all(beat.job != roll.job for beat in roll.beats.values())
        if not may_be_starting or roll.now - self._claim[1] > _SECONDS_FROM_CLAIM_TO_HEARTBEAT:
            roll.claim_for(self._beat.job)
