"""What the command asks of one run, and the files through which that run answers."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    script: str | None
    """None is a plain LightningCLI, which takes its classes from the config."""
    is_module: bool
    arguments: list[str]
    implies_fit: bool
    """Whether `arguments` may lack the subcommand that most scripts need."""
    strategy: str | dict[str, Any] | None
    """A name, or a class path with arguments. None keeps the script's own."""
    devices: int
    nodes: int
    steps: int
    warmup_steps: int
    scaling: str
    global_batch: int | None
    batch_option: str | None
    scratch: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def report_file(self) -> Path:
        return Path(self.scratch, "report.json")

    @property
    def progress_file(self) -> Path:
        return Path(self.scratch, "progress")

    @property
    def cause_file(self) -> Path:
        return Path(self.scratch, "cause")
