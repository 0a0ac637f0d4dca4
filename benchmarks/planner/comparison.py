"""Run the contenders in turns, then plan the same job with the step time that the limit had."""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, cast

from benchmarks import contenders, machine, report
from benchmarks.contenders import LIMIT, Contender
from benchmarks.lightning_loop import LightningLoop, PlainModule
from benchmarks.measure import measure
from benchmarks.pacer import WARM_UP_STEPS
from benchmarks.planner.holdings import model_state_bytes, plan
from benchmarks.settings import Settings
from benchmarks.workload import count_parameters

# The planner's name for each contender.
ROWS = {
    **{name: name for name in ("ldp_ddp", "ldp_zero1", "ldp_zero2", "ldp_zero3", "ldp_fsdp2")},
    "ldp_fp8": "ldp_ddp+fp8",
}
_COLUMNS = ["Strategy", "Model state, MB (5%)", "Sent a step, MB (2%)", "Step, ms (20%)"]


def reference_module(width: int, blocks: int) -> PlainModule:
    return PlainModule(Settings(width=width, blocks=blocks))


def _weighed(contender: Contender, folder: Path) -> Contender:
    class Weighed(PlainModule):
        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            if batch_idx == WARM_UP_STEPS - 2:
                (folder / f"{contender.name}.{self.global_rank}").write_text(
                    str(model_state_bytes(self.trainer))
                )

    return replace(contender, train=replace(cast(LightningLoop, contender.train), module=Weighed))


def compare(settings: Settings) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = measure([_weighed(one, folder) for one in contenders.load([LIMIT, *ROWS])], settings)
        held = {name: max(int(file.read_text()) for file in folder.glob(f"{name}.*")) for name in ROWS}
    limit = median(results[LIMIT].step_seconds)
    planned = plan(
        f"{__name__}:reference_module",
        *("--model-arg", f"width={settings.width}", "--model-arg", f"blocks={settings.blocks}"),
        *("--ranks", settings.ranks, "--accelerator", "cpu", "--link-speed", "1Gbit/s", "--step-time", limit),
        *("--batch-size", settings.batch_size, "--sequence-length", settings.sequence_length),
    )["strategies"]
    rows = []
    for name, row in ROWS.items():
        sent = results[name].model_sizes_sent * 4 * count_parameters(settings)
        rows.append(
            [
                row,
                _cell(planned[row]["model_state"]["total"] / 1e6, held[name] / 1e6, 0.05),
                _cell(planned[row]["bytes_sent"] / 1e6, sent / 1e6, 0.02),
                _cell(1000 * planned[row]["step_seconds"], 1000 * median(results[name].step_seconds), 0.2),
            ]
        )
    heading = f"Planned / measured (error), with targets in the header. The limit took {1000 * limit:.0f} ms."
    return "\n\n".join([heading, report.machine_line(machine.describe()), report.table(_COLUMNS, rows)])


def _cell(planned: float, measured: float, target: float) -> str:
    error = planned / measured - 1
    return f"{planned:.4g} / {measured:.4g} ({error:+.1%}){' **missed**' * (abs(error) > target)}"
