"""Checks of `FSDP2Strategy`'s arguments, in all the forms that Lightning's `FSDPStrategy` takes."""

from typing import Any

from lightning_dp import _values

SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")

_ALL_ARE_SHARDED = "every parameter is sharded; freeze those that should not train"
_REPLACEMENTS = {
    "ignored_modules": _ALL_ARE_SHARDED,
    "ignored_states": _ALL_ARE_SHARDED,
    "param_init_fn": "give each module that is built on the meta device a `reset_parameters()`",
    "device_id": "choose devices with `Trainer(devices=...)`",
}


def refuse_unless_none(**given: Any) -> None:
    for name, value in given.items():
        if _values.optional(value) is not None:
            raise ValueError(f"`{name}={value!r}` is not supported: {_REPLACEMENTS[name]}.")


def sharding_strategy_name(value: Any) -> str:
    name = getattr(value, "name", value)  # torch's enum
    return _values.one_of("sharding_strategy", name, SHARDING_STRATEGIES)


def offloads(value: Any) -> bool:
    value = _values.optional(value)
    return _values.flag("cpu_offload", False if value is None else getattr(value, "offload_params", value))


def compile_options(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict):
        names = ("backend", "dynamic", "fullgraph", "mode", "options")
        return {_values.one_of("compile", name, names): _values.optional(value[name]) for name in value}
    return {} if _values.flag("compile", value) else None


def mesh_shape(value: Any, sharding_strategy: str) -> tuple[int, int] | None:
    if _values.optional(value) is None:
        return None
    shape = getattr(value, "shape", value)  # a `DeviceMesh`
    if not (isinstance(shape, tuple | list) and len(shape) == 2 and all(map(is_count, shape))):
        raise ValueError(f"`device_mesh={value!r}` is not valid. Give two counts: (replicas, shards).")
    if sharding_strategy == "NO_SHARD" and shape[1] > 1:
        raise ValueError(f"`device_mesh={value!r}` has shards. Use `sharding_strategy='HYBRID_SHARD'`.")
    return shape[0], shape[1]


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0
