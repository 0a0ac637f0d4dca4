import subprocess
import sys
from datetime import timedelta
from functools import partial

import pytest
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.strategies import Strategy, StrategyRegistry
from torch import nn
from torch.distributed.fsdp import wrap

from lightning_dp import BucketedDDPStrategy, ZeROStrategy
from lightning_dp.compression import FP8, Int4, PowerSGD
from lightning_dp.strategies.policies import select_modules
from tests.support.ranks import RankError, run_ranks
from tests.support.training import Case, fit
from tests.test_codecs import Rounding


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stage": 4}, "`stage=4`.*1, 2"),
        ({"offload_optimizer": "disk"}, "`offload_optimizer='disk'`.*'cpu', 'nvme'"),
        ({"offload_optimizer": "nvme"}, "needs `offload_dir`"),
        ({"offload_parameters": True}, "`offload_parameters` needs `stage=3`"),
        ({"stage": 1, "auto_wrap_policy": ["Block"]}, "`auto_wrap_policy` needs `stage=3`"),
        ({"stage": 3, "persistence_threshold": 0.5}, "whole number"),
        ({"stage": True}, "`stage=True`"),
        ({"transport": "tcp"}, "`transport='tcp'`.*'auto', 'native', 'p2p'"),
        ({"bucket_cap_mb": 0}, "`bucket_cap_mb=0`.*positive"),
        ({"bucket_cap_mb": float("nan")}, "`bucket_cap_mb=nan`"),
        ({"bucket_cap_mb": "25"}, "`bucket_cap_mb='25'`"),
        ({"overlap": "no"}, "`overlap='no'`.*True, False"),
        ({"timeout": -1}, "`timeout=-1`.*seconds"),
        ({"start_method": "thread"}, "'popen', 'spawn', 'fork'"),
        ({"process_group_backend": "glue"}, "'glue'.*'gloo'"),
        ({"compression": "zip"}, "`compression='zip'`"),
        ({"stage": 3, "compression": "powersgd"}, "residual.*stage 3 would save little.*'int4'"),
        ({"weight_compression": "int8"}, "`weight_compression` needs `stage=3`"),
        ({"stage": 3, "weight_compression": "topk"}, "`weight_compression='topk'`.*every weight"),
        ({"stage": 3, "weight_compression": "zip"}, "`weight_compression='zip'`"),
        ({"optimizer_sharding": "rows"}, "'auto', 'elementwise', 'per_tensor'"),
        ({"activation_checkpointing_policy": [3]}, "module classes"),
        ({"bucket_cap": 5}, "no argument `bucket_cap`. Did you mean `bucket_cap_mb`.*stage.*transport"),
        ({"mixed_precision": "bf16"}, r"use `Trainer\(precision"),
        ({"ddp_comm_hook": print}, "`ddp_comm_hook=.*not supported"),
    ],
)
def test_a_bad_argument_is_named_with_the_choices(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ZeROStrategy(**settings)


def test_ddp_has_no_stage():
    with pytest.raises(TypeError, match="BucketedDDPStrategy has no argument `stage`"):
        BucketedDDPStrategy(stage=1)


def test_names_are_registered_beside_lightnings():
    assert type(StrategyRegistry.get("ldp_ddp")) is BucketedDDPStrategy
    assert [
        StrategyRegistry.get(f"ldp_zero{stage}").stage for stage in (1, 2, 3, "2_offload", "3_offload")
    ] == [1, 2, 3, 2, 3]
    assert type(StrategyRegistry.get("ddp")).__name__ == "DDPStrategy"


def parser():
    result = ArgumentParser(exit_on_error=False)
    result.add_argument("--strategy", type=Strategy)
    return result


def from_yaml(text):
    return parser().instantiate_classes(parser().parse_string(text)).strategy


@pytest.mark.parametrize("name", ["BucketedDDPStrategy", "ZeROStrategy"])
def test_a_saved_ddp_config_moves_over_by_changing_the_class(name):
    stock = (
        "strategy: {class_path: lightning.pytorch.strategies.DDPStrategy, init_args: {static_graph: true}}"
    )
    saved = yaml.safe_load(parser().dump(parser().parse_string(stock), skip_none=False))
    assert len(saved["strategy"]["init_args"]) > 20
    saved["strategy"]["class_path"] = f"lightning_dp.{name}"
    strategy = from_yaml(yaml.safe_dump(saved))
    assert type(strategy).__name__ == name
    assert strategy._timeout == timedelta(minutes=30)


@pytest.mark.parametrize("policy", ["[Linear]", "Linear", "[torch.nn.Linear]"])
@pytest.mark.parametrize("timeout", ["90", "90.0", "'0:01:30'", "0:01:30"])
def test_yaml_survives_being_saved_and_read_again(timeout, policy):
    arguments = f"{{stage: 1, timeout: {timeout}, activation_checkpointing_policy: {policy}}}"
    text = f"strategy: {{class_path: lightning_dp.ZeROStrategy, init_args: {arguments}}}"
    strategy = from_yaml(parser().dump(parser().parse_string(text), skip_none=False))
    assert (strategy.stage, strategy._timeout) == (1, timedelta(seconds=90))
    assert len(select_modules("policy", strategy._recompute_policy, Case())) == 7


@pytest.mark.parametrize(
    ("written", "codec"),
    [
        ("fp8", FP8()),
        ("{class_path: lightning_dp.compression.FP8}", FP8()),
        ("{class_path: Int4, init_args: {block_size: 32}}", Int4(32)),
        ("{class_path: lightning_dp.compression.PowerSGD, init_args: {rank: 2}}", PowerSGD(2)),
        ("{class_path: tests.test_codecs.Rounding}", Rounding()),
    ],
)
def test_codecs_can_be_written_in_yaml(written, codec):
    text = (
        f"strategy: {{class_path: lightning_dp.BucketedDDPStrategy, init_args: {{compression: {written}}}}}"
    )
    strategy = from_yaml(parser().dump(parser().parse_string(text), skip_none=False))
    assert repr(strategy._config.codec) == repr(codec)


@pytest.mark.parametrize(
    "policy",
    [
        {nn.Sequential},
        nn.Sequential,
        ["torch.nn.Sequential"],
        wrap.ModuleWrapPolicy({nn.Sequential}),
        partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={nn.Sequential}),
        partial(wrap.size_based_auto_wrap_policy, min_num_params=400),
    ],
)
def test_policies_choose_the_blocks(policy):
    model = Case()
    assert select_modules("policy", policy, model) == list(model.blocks)


def test_a_policy_that_matches_nothing_lists_the_classes():
    with pytest.raises(RankError, match=r"'Blokc'.*matches no submodule.*Linear, ModuleList, Sequential"):
        run_ranks(1, fit, Case, 1, 2, {"activation_checkpointing_policy": ["Blokc"]})


def test_checkpointed_blocks_run_again_in_backward():
    class Counting(Case):
        batches = 1

        def build(self):
            self.blocks[0][0].register_forward_pre_hook(lambda *_: self.seen.append(1))

    for policy, calls in ((None, 1), ({nn.Sequential}, 2)):
        assert (
            len(run_ranks(1, fit, Counting, 1, 2, {"activation_checkpointing_policy": policy})[0]["seen"])
            == calls
        )


def test_the_package_does_not_import_deepspeed():
    code = "import sys, lightning_dp; sys.exit('deepspeed' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
