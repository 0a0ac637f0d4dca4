"""What the replicas have done, from lines that each appends as it goes, so that a kill loses none."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any


def note(path: Path, event: str, **facts: Any) -> None:
    entry = {"event": event, "pid": os.getpid(), "rank": int(os.environ["RANK"]), **facts}
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


class Journal:
    def __init__(self, path: Path) -> None:
        path.write_text("")
        self.path, self._offset = path, 0
        self.step = self.batches_computed = 0
        self.last_progress = time.monotonic()
        self.pids: dict[int, int] = {}
        """The latest process of each rank."""
        self.last_merge: dict[int, int] = {}
        """Of each process."""
        self.merged: dict[int, int] = {}
        """The batches that went into each merge."""
        self.checksums: dict[int, set[int]] = defaultdict(set)
        """Of the global weights that the members held after each merge."""
        self.results: list[dict[str, Any]] = []

    def read(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        for entry in map(json.loads, lines):
            self.pids[entry["rank"]] = entry["pid"]
            if entry["event"] == "batch":
                self.batches_computed += 1
                if entry["step"] > self.step:
                    self.step, self.last_progress = entry["step"], time.monotonic()
            elif entry["event"] == "merge":
                self.last_merge[entry["pid"]] = number = entry["number"]
                self.merged[number] = entry["batches"]
                self.checksums[number].add(entry["checksum"])
            elif entry["event"] == "result":
                self.results.append(entry)

    def members(self) -> set[int]:
        """The ranks whose present process took part in one of the last two merges."""
        recent = sorted(self.merged)[-2:]
        return {rank for rank, pid in self.pids.items() if self.last_merge.get(pid) in recent}
