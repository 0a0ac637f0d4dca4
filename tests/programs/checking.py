"""Run programs on forked ranks and in one process, and say which have gone wrong."""

import re
import tempfile
import traceback
from itertools import count
from pathlib import Path

import torch

from tests.programs.actions import AFTER_TRAINING
from tests.programs.interpreter import run
from tests.support.ranks import RankError, run_ranks

_SECONDS_FOR_EACH, _PER_FORK = 25, 12
_TOLERANCES = {"32-true": 1e-4, "64-true": 1e-6, "bf16-mixed": 0.03, "bf16-true": 0.06}
_WRITES = ("write", "write gradient", "optimizer")


def _writes_alone(_, action):
    return action.alone and action.kind in _WRITES


def _uses_a_gradient_alone(_, action):
    return action.alone and (action.kind == "write gradient" or "gradient" in action.verb)


def _loads_alone_into_shards(program, action):
    """Outside a fit, or under FSDP2 within a step, one rank cannot load for all."""
    in_a_step = action.hook in ("training_step", "validation_step") and "fsdp2" in program.stages
    return action.verb == "load_and_broadcast" and (in_a_step or action.hook == "after_fit")


def _is_missed_by_an_idle_rank(program, action):
    is_joint = action.kind == "broadcast" or (action.kind == "write" and "fsdp2" in program.stages)
    return program.missing_batches and action.hook in ("training_step", "on_after_backward") and is_joint


def _fails_in_backward_unevenly(program, action):
    has_other_paths = program.missing_batches or any(
        other.hook == "loss" and other.alone for other in program.actions
    )
    return action.verb == "fail_in_backward" and has_other_paths


# The errors that are a good outcome, and the actions that may cause each.
_ERRORS = [
    ("the planted error", lambda _, action: action.verb == "fail"),
    ("some ranks only|Only some ranks|different (values|ways|numbers of writes)", _writes_alone),
    ("so must code that changes `optimizer.state`", _writes_alone),
    ("some ranks only|Only some ranks", _loads_alone_into_shards),
    ("Only some ranks|out of step", _is_missed_by_an_idle_rank),
    ("Backward raised an exception on some ranks only", _fails_in_backward_unevenly),
    ("already dropped its part", _uses_a_gradient_alone),
]


def outcomes(programs):
    """For each, "right", "error" if it ended in one that names the cause, or else what is wrong."""
    results = [None] * len(programs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = _run_all(None, programs, folder / "one")
        for world_size in {program.world_size for program in programs}:
            positions = [i for i, program in enumerate(programs) if program.world_size == world_size]
            found = _run_all(world_size, [programs[i] for i in positions], folder / str(world_size))
            for position, ranks in zip(positions, found, strict=True):
                results[position] = _judge(programs[position], expected[position][0], ranks)
    return results


def is_fault(outcome):
    return outcome not in ("right", "error", "invalid")


def shrink(program):
    """Drop the actions and settings that the fault does not need."""
    while True:
        actions, plain = program.actions, type(program)()
        simpler = [program._replace(actions=actions[:i] + actions[i + 1 :]) for i in range(len(actions))]
        simpler += [
            program._replace(options={k: v for k, v in program.options.items() if k != key})
            for key in program.options
        ]
        simpler += [
            program._replace(**{name: getattr(plain, name)})
            for name in program._fields[5:]
            if getattr(program, name) != getattr(plain, name)
        ]
        if (smaller := next((each for each in simpler if is_fault(*outcomes([each]))), None)) is None:
            return program
        program = smaller


def _run_all(world_size, programs, folder):
    """By program and rank, a result or a traceback. One set of ranks runs many, until one raises."""
    folder.mkdir()
    ranks, results = range(world_size or 1), []

    def main(numbers):
        rank = torch.distributed.get_rank() if world_size else None
        for number in numbers:
            try:
                result = run(programs[number], rank, folder / str(number))
            except BaseException:
                result = traceback.format_exc()
            torch.save(result, folder / f"{number}.{rank or 0}")
            if isinstance(result, str) and world_size:
                return

    while len(results) < len(programs):
        numbers, trouble = range(len(results), len(programs))[:_PER_FORK], None
        try:
            run_ranks(world_size, main, numbers, deadline=_SECONDS_FOR_EACH + 2 * len(numbers))
        except (AssertionError, RankError) as error:
            trouble = f"{type(error).__name__}: {error}"
        for number in count(numbers.start):
            paths = [folder / f"{number}.{rank}" for rank in ranks]
            found = [torch.load(path) if path.exists() else None for path in paths]
            has_ended = any(not isinstance(each, dict) for each in found) and world_size
            is_last = has_ended or number == numbers[-1]
            results.append([trouble] if trouble and is_last else found)
            if is_last:
                break
    return results


def _judge(program, expected, ranks):
    if isinstance(expected, str) and "the planted error" not in expected:
        return "invalid"  # one process cannot run it either
    errors = [each for each in ranks if not isinstance(each, dict)]
    if errors:
        return _judge_errors(program, errors)
    if isinstance(expected, str):
        return "the planted error was lost"
    lone_writes = [action for action in program.actions if action.alone and action.kind in _WRITES]
    if lone_writes and any("differs from rank" in text for each in ranks for text in each["warnings"]):
        return "error"  # of weights that every rank keeps whole, as under stock DDP
    for rank, result in enumerate(ranks):
        # What one rank writes to a model that is whole there need not reach the others at once.
        is_exempt = rank != program.lone_rank and lone_writes
        parts = ["weights", "seen"] if not is_exempt else [] if _ends_apart(lone_writes) else ["weights"]
        for part in parts:
            for key, value in result[part].items():
                wanted, tolerance = expected[part].get(key), _TOLERANCES[program.precision]
                if wanted is None or wanted.shape != value.shape:
                    return f"rank {rank} has {part} {key}, unlike one process"
                if not torch.allclose(value, wanted, rtol=tolerance, atol=tolerance):
                    return f"on rank {rank}, {part} {key} is off by {(value - wanted).abs().max():.2g}"
    return "right"


def _ends_apart(lone_writes):
    return any(action.hook in AFTER_TRAINING for action in lone_writes)


def _judge_errors(program, errors):
    causes = [text for text, may_cause in _ERRORS if any(may_cause(program, a) for a in program.actions)]
    if causes and any(re.search("|".join(causes), error or "") for error in errors):
        return "error"
    return "\n".join(error or "a rank did not end" for error in errors)
