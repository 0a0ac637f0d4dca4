"""Strike a job with a fault, resume it, and say whether anything was lost."""

import multiprocessing
import random
import re
import shutil
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

from tests.campaign import running
from tests.campaign.faults import BATCHES, DAMAGES, NEEDS_NAMESPACES, NOT_EXACT, STEPS
from tests.campaign.job import SHORT_TIMEOUT

GOOD = ("went on", "saved and stopped", "named error", "not reached")
_SECONDS_TO_END = 20
"""From a fault to the last rank's error, besides the timeout where a rank is silent."""
_DIED = r"Rank {victim} ended without raising"
_CAUSES = {
    "kill": _DIED,
    "killed worker": r"DataLoader worker \(pid.* (killed|exited)",
    "freeze": r"Rank {victim} stopped responding",
    "exception": "the planted error",
    "sigterm": _DIED,  # before training has begun, or after it
    "sigterm to all": r"Rank \d ended without raising",
    "partition": "stopped responding|host is unreachable|the network failed|exchanges between the replicas",
    "full disk": "No space left on device",
}
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "sigterm": 15, "sigterm to all": 15}


class MishandledError(Exception):
    pass


def outcome(fault, references):
    """One of `GOOD`, or what went wrong. `references` is a folder that keeps the unbroken runs."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def main():
            try:
                result = _check(fault, folder, references)
            except MishandledError as error:
                result = str(error)
            except BaseException:
                result = traceback.format_exc()
            (folder / "outcome").write_text(result)

        (folder / "saved").mkdir()
        process = multiprocessing.get_context("fork").Process(target=main)  # which may enter namespaces
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            process.start()
        process.join()
        return (folder / "outcome").read_text()


def _check(fault, folder, references):
    job = fault.job
    if fault.kind in NEEDS_NAMESPACES:
        running.enter_namespaces(folder)
    if fault.kind == "damaged file":
        return _check_damage(fault, folder, references)
    if fault.in_resume:
        _require_finished(running.run(job, folder, epochs=1))
    reports = running.run(job, folder, fault=fault)
    if not (folder / "struck").exists():
        _require_finished(reports)
        return "not reached"
    result = _judge_end(fault, reports, float((folder / "struck").read_text()))
    if fault.kind == "sigusr1" and result == "went on":
        _require_unbroken(job, reports, references)
    if fault.kind in NEEDS_NAMESPACES:
        running.mend_network()
        (folder / "saved" / "filler").unlink(missing_ok=True)
    committed = [int(path.suffix[1:]) for path in folder.glob("committed.*")]
    if result == "saved and stopped":
        committed.append(min(report["step"] for report in reports if "step" in report))
    resumed = running.run(job, folder)
    _require_unbroken(job, resumed, references)
    if (start := resumed[0]["first_step"]) < max(committed, default=0):
        raise MishandledError(f"step {max(committed)} was committed, but the run resumed at {start}")
    return result


def _judge_end(fault, reports, struck_at):
    ends, has_finished = set(), any(report["end"] == "finished" for report in reports)
    for rank, report in enumerate(reports):
        end, is_struck = report["end"], rank == fault.victim or fault.kind == "sigterm to all"
        seconds = report.get("time", struck_at) - struck_at
        if seconds > _SECONDS_TO_END + SHORT_TIMEOUT * (fault.kind in ("freeze", "partition")):
            raise MishandledError(f"rank {rank} took {seconds:.0f} s to end\n{_describe(reports)}")
        if end == "finished" or (is_struck and end == f"signal {int(_SIGNALS.get(fault.kind, 0))}"):
            ends.add(end)
        elif end.startswith("SystemExit: 0") and fault.job.strategy == "elastic" and has_finished:
            ends.add("dropped")  # and the others finished before it could join again
        elif "SIGTERMException" in end and (fault.kind.startswith("sigterm") or _stops_on_sigusr1(fault)):
            ends.add("stopped")
        elif fault.kind in _CAUSES and re.search(_CAUSES[fault.kind].format(victim=fault.victim), end):
            ends.add("error")
        else:
            raise MishandledError(f"rank {rank} did not name the cause\n{_describe(reports)}")
    if ends == {"stopped"}:
        return "saved and stopped"
    if "finished" in ends and (fault.job.strategy == "elastic" or "error" not in ends):
        return "went on"
    return "named error"


def _stops_on_sigusr1(fault):
    return fault.kind == "sigusr1" and fault.job.strategy == "elastic"


def _check_damage(fault, folder, references):
    job, generator, saved = fault.job, random.Random(fault.seed), folder / "saved"
    _require_finished(running.run(job, folder, epochs=2))
    last, older = (saved / "last.ckpt").resolve(), saved / "epoch=0.ckpt"
    file = generator.choice(sorted(last.iterdir())) if last.is_dir() else last
    data, damage = bytearray(file.read_bytes()), generator.choice(DAMAGES if last.is_dir() else DAMAGES[:2])
    if damage == "flip a bit":
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        file.write_bytes(data)
    elif damage == "cut short":
        file.write_bytes(data[: generator.randrange(len(data))])
    elif damage == "remove":
        file.unlink()
    else:
        shutil.copy(*older.glob(file.name[:4] + "*"), file)
    reports = running.run(job, folder)
    if all(report["end"] == "finished" for report in reports):  # the bit was in padding
        _require_unbroken(job, reports, references)
        if reports[0]["first_step"] != 2 * BATCHES:
            raise MishandledError(f"after '{damage}' it resumed at step {reports[0]['first_step']}")
        return "went on"
    if not all(re.search(r"CheckpointError.*last\.ckpt", report["end"]) for report in reports):
        raise MishandledError(f"'{damage}' in {file.name} was not named\n{_describe(reports)}")
    _require_unbroken(job, running.run(job, folder, ckpt_path=older), references)
    return "named error"


def _require_finished(reports):
    if any(report["end"] != "finished" for report in reports):
        raise MishandledError(f"a run without a fault failed\n{_describe(reports)}")


def _require_unbroken(job, reports, references):
    _require_finished(reports)
    expected = reports[0]["weights"] if job.strategy in NOT_EXACT else _reference(job, references)
    for rank, report in enumerate(reports):
        if report["step"] < STEPS or any(
            not torch.equal(report["weights"][k], expected[k]) for k in expected
        ):
            raise MishandledError(
                f"rank {rank} went from step {report['first_step']} to {report['step']}, with other weights"
            )


def _reference(job, references):
    path = references / f"{job.strategy}-{job.workers}-{job.world_size}"
    if not path.exists():
        with tempfile.TemporaryDirectory() as name:  # a short path, since workers put sockets there
            _require_finished(reports := running.run(job, Path(name)))
            torch.save(reports[0]["weights"], draft := references / Path(name).name)
            draft.rename(path)
    return torch.load(path)


def _describe(reports):
    return "\n".join(f"rank {n}: {r['end']}\n{r.get('trace', '')}" for n, r in enumerate(reports))
