"""About a minute of generated programs. `python -m tests.programs` runs thousands."""

from unittest import mock

import pytest

from lightning_dp.engine.weights import ResidentWeights
from tests.programs import checking
from tests.programs.grammar import Action, Program, draw_programs


@pytest.mark.parametrize("seed", [1, 2])
def test_generated_programs_are_right_or_name_their_cause(seed):
    programs = draw_programs(24, seed)
    outcomes = checking.outcomes(programs)
    assert not [pair for pair in zip(programs, outcomes, strict=True) if checking.is_fault(pair[1])]
    assert outcomes.count("right") > len(programs) / 2


def test_a_planted_fault_is_found_and_reduced():
    write = Action("assign_data", "on_before_optimizer_step", batch=5)
    program = Program((Action("norm", "on_train_start"), write), stage=1, clips=True)
    assert checking.outcomes([program]) == ["right"]
    with mock.patch.object(ResidentWeights, "update_shard", lambda _: None):
        assert checking.shrink(program).actions == (write,)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_gradient_edit_is_not_blended_when_the_first_backward_reorders_the_buckets(stage):
    freeze = Action("freeze_or_thaw", "on_train_start", batch=0, layer="blocks.1.2")
    edits = [
        Action(verb, "on_before_optimizer_step", batch=0, layer="head", alone=alone)
        for alone in (False, True)
        for verb in ("scale_gradient", "drop_gradient", "zero_gradient", "assign_gradient")
    ]
    programs = [Program((freeze, edit), stage=stage, lone_rank=1) for edit in edits]
    assert checking.outcomes(programs) == ["right"] * 4 + ["error"] * 4


@pytest.mark.parametrize("hook", ["on_train_end", "after_fit"])
def test_a_save_reports_weights_that_one_rank_has_written_since_the_last_epoch(hook):
    actions = (Action("load", hook, 5, "blocks.2.2", alone=True), Action("save", hook, 5))
    programs = [Program(actions, stage=stage, lone_rank=1) for stage in (0, 2, 3)]
    assert checking.outcomes(programs) == ["error"] * 3


@pytest.mark.parametrize(("hook", "batch"), [("on_train_start", 0), ("training_step", 4)])
def test_one_rank_may_read_another_block_between_two_writes_of_all_ranks(hook, batch):
    write = Action("assign_data", hook, batch, "blocks.1.2")
    read = Action("clone", hook, batch, "blocks.2.2", alone=True)
    then = [(), (write._replace(layer="blocks.0.2"),), (read, write)]
    programs = [Program((write, read, write, *rest), stage=3) for rest in then]
    programs.append(Program((write._replace(verb="set_rows", alone=True), read), stage=3))
    assert checking.outcomes(programs) == ["right"] * 3 + ["error"]


def test_one_rank_may_not_load_weights_that_the_others_have_already_used_in_that_step():
    def program(verb, hook, alone):
        return Program((Action(verb, hook, 1, "blocks.2.2", alone),), stage=3, world_size=3, lone_rank=2)

    allowed = [("load", "on_train_batch_start", True), ("load_and_broadcast", "training_step", False)]
    programs = [program("load", "training_step", True), *(program(*each) for each in allowed)]
    programs = [each._replace(options={"persistence_threshold": 0}) for each in programs]
    assert checking.outcomes(programs) == ["error", "right", "right"]
