import subprocess
import sys
from datetime import timedelta
from functools import partial
from operator import attrgetter

import pytest
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.strategies import Strategy, StrategyRegistry
from torch import nn
from torch.distributed.fsdp import wrap

import lightning_dp
from lightning_dp import BucketedDDPStrategy, ZeROStrategy
from lightning_dp.compression import FP8, Int4, PowerSGD, TopK
from lightning_dp.model.policies import select_modules
from tests.comm.test_codecs import Rounding
from tests.support.ranks import RankError, run_ranks
from tests.support.training import Case, assert_matches_one_process, fit


@pytest.mark.quick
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


@pytest.mark.quick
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


@pytest.mark.quick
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
        ("{class_path: PowerSGD, init_args: {values: int8}}", PowerSGD(values="int8")),
        ("{class_path: TopK, init_args: {density: 0.25, structured: true, decay: 0}}", TopK(0.25, True, 0)),
        ("{class_path: tests.comm.test_codecs.Rounding}", Rounding()),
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


TYPED = [
    ("ZeROStrategy", "offload_optimizer: CPU", lambda s: s._config.offload_optimizer, "cpu"),
    ("ZeROStrategy", "offload_parameters: none", lambda s: s._config.offload_parameters, None),
    ("ZeROStrategy", "state_dict_type: SHARDED", lambda s: s._checkpointer._saves_folders, True),
    ("ZeROStrategy", "optimizer_sharding: None", lambda s: s._config.optimizer_sharding, "none"),
    ("ZeROStrategy", "persistence_threshold: 1e5", lambda s: s._config.persistence_threshold, 100_000),
    ("ZeROStrategy", "auto_wrap_policy: none, weight_compression: None", lambda s: s._wrap_policy, None),
    ("ZeROStrategy", "unshard_after_run: none, timeout: none", lambda s: s._timeout, None),
    ("BucketedDDPStrategy", "compression: FP8", lambda s: type(s._config.codec), FP8),
    ("BucketedDDPStrategy", "compression: none, bucket_cap_mb: NONE", lambda s: s._config.codec, None),
    ("BucketedDDPStrategy", "transport: P2P, start_method: Spawn", lambda s: s._start_method, "spawn"),
    ("BucketedDDPStrategy", "process_group_backend: GLOO", lambda s: s.process_group_backend, "gloo"),
    ("BucketedDDPStrategy", "timeout: 1e3", lambda s: s._timeout.seconds, 1000),
    (
        "FSDP2Strategy",
        "sharding_strategy: no_shard, device_mesh: none",
        lambda s: s.sharding_strategy,
        "NO_SHARD",
    ),
    (
        "FSDP2Strategy",
        "tensor_parallel_size: 2, tensor_parallel_plan: {a: COLWISE}",
        lambda s: s._plan,
        {"a": "colwise"},
    ),
    ("DiLoCoStrategy", "sync_every: 1e3, local_share: none", lambda s: s._round_settings.sync_every, 1000),
    (
        "DiLoCoStrategy",
        "min_replicas: none, outer_lr: 7e-1",
        lambda s: s._replicas.survives_rank_death,
        False,
    ),
    ("AsyncDPStrategy", "max_staleness: 1e1", lambda s: s.max_staleness, 10),
    ("LRScaling", "base_batch_size: 1e3, rule: SQRT, batch_size: none", lambda c: c.rule, "sqrt"),
    ("GradientNoiseScale", "every_n_steps: 1e2", lambda c: c.every_n_steps, 100),
    (
        "ScalingEfficiency",
        "baseline: none, scaling: Strong, warmup_steps: 1e1",
        lambda c: c._scaling,
        "strong",
    ),
    ("compression.Int4", "block_size: 1e2, error_feedback: none", lambda c: c.block_size, 100),
]


@pytest.mark.parametrize(("name", "text", "read", "expected"), TYPED, ids=[row[1] for row in TYPED])
def test_arguments_as_people_type_them(name, text, read, expected):
    cls, config = attrgetter(name)(lightning_dp), ArgumentParser(exit_on_error=False)
    config.add_argument("--it", type=cls)
    parsed = config.parse_string(f"it: {{class_path: lightning_dp.{name}, init_args: {{{text}}}}}")
    saved = config.parse_string(config.dump(parsed, skip_none=False))
    in_python = cls(**yaml.safe_load(f"{{{text}}}"))
    for made in (config.instantiate_classes(parsed).it, config.instantiate_classes(saved).it, in_python):
        assert (read(made), type(read(made))) == (expected, type(expected))


@pytest.mark.parametrize(
    ("cls", "settings", "limit"),
    [
        (ZeROStrategy, {"bucket_cap_mb": 1e308}, "1,000,000,000,000 MiB"),
        (ZeROStrategy, {"timeout": 1e18}, "1,000,000,000 seconds"),
        (ZeROStrategy, {"timeout": timedelta.max}, "1,000,000,000 seconds"),
        (ZeROStrategy, {"persistence_threshold": 1e300}, "1,000,000,000,000,000"),
        (lightning_dp.DiLoCoStrategy, {"heartbeat_timeout": float("inf")}, "1,000,000,000 seconds"),
        (lightning_dp.DiLoCoStrategy, {"sync_every": 10**400}, "9,223,372,036,854,775,807"),
        (Int4, {"block_size": 1e12}, "1,073,741,824"),
    ],
)
def test_an_absurd_value_is_told_the_limit(cls, settings, limit):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}=.*The limit is {limit}"):
        cls(**settings)


@pytest.mark.parametrize("transport", ["auto", "p2p"])
def test_values_at_their_limits_train(transport):
    limits = {"bucket_cap_mb": 1e12, "timeout": 1e9, "persistence_threshold": 1e15, "async_save": True}
    assert_matches_one_process(Case, 3, strategy={"transport": transport, **limits})
