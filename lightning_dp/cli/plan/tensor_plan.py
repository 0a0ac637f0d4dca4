"""Find the `tensor_parallel_plan` of a model, and the sizes that it allows."""

from typing import Any

from torch import nn

from lightning_dp._compat.namespaces import lightning_base
from lightning_dp.cli.plan.quantities import PlanError
from lightning_dp.cli.plan.sources import AssumedTransformer
from lightning_dp.cli.plan.workload import TensorPlan
from lightning_dp.engine.interop.quantised_state import blocks_of
from lightning_dp.engine.quantised.weights import quantised_weights
from lightning_dp.fsdp2.tensor_parallel import check_plan, resolve_plan

_ASSUMED = {
    **{f"blocks.*.{name}": "colwise" for name in ("query", "key", "value", "gate", "up")},
    **{f"blocks.*.{name}": "rowwise" for name in ("out", "down")},
    **dict.fromkeys(("embedding", "head"), "colwise_gather_output"),
}


def find_tensor_plan(
    model: nn.Module, given: list[str], optimizers: list[Any], sizes: list[int]
) -> TensorPlan:
    """`given` are the user's PATTERN=STYLE. The result has those of `sizes` that the strategy accepts."""
    if quantised_weights(model) or any("lora_" in name for name, _ in model.named_parameters()):
        return TensorPlan(obstacle="it cannot split quantised layers or those with LoRA adapters")
    if any(blocks_of(optimizer) is not None for optimizer in optimizers):
        return TensorPlan(obstacle="the state of a quantised optimizer is not sharded under it")
    is_assumed = isinstance(model, AssumedTransformer)
    patterns = {pattern: style for pattern, _, style in (text.partition("=") for text in given)}
    patterns = patterns or (_ASSUMED if is_assumed else _hugging_face_plan(model))
    if not patterns:
        return TensorPlan(obstacle="the model has no plan that it can use; see --tensor-parallel-plan")
    try:
        check_plan(2, patterns)
        styles = {
            model.get_submodule(path): style
            for pattern, style in patterns.items()
            for path in resolve_plan(model, {pattern: style}, 1)
        }
    except ValueError as error:
        if given:
            raise PlanError(f"--tensor-parallel-plan {' '.join(given)} is not valid: {error}") from None
        return TensorPlan(obstacle="it cannot follow the model's own plan; see --tensor-parallel-plan")

    def divides(size: int) -> bool:
        configs = (getattr(module, "config", None) for module in model.modules())
        names = ("num_attention_heads", "num_key_value_heads")
        heads = {
            getattr(c, name, None) or size for c in {id(c): c for c in configs}.values() for name in names
        }
        try:
            return bool(resolve_plan(model, patterns, size)) and not any(count % size for count in heads)
        except ValueError:
            return False

    allowed = [size for size in sizes if is_assumed or divides(size)]
    prefix = "" if lightning_base(type(model)) else "model."
    patterns = {prefix + pattern: style for pattern, style in patterns.items()}
    obstacle = "" if allowed else "no size divides the ranks of a node, the heads and the layers' features"
    return TensorPlan(patterns, styles, allowed, obstacle)


def _hugging_face_plan(model: nn.Module) -> dict[str, str]:
    """The plan in the base model's config, with the embedding and the head unless they are tied."""
    patterns: dict[str, str] = {}
    paths = {module: path for path, module in model.named_modules()}
    for module, path in paths.items():
        pretrained: Any = module
        if not hasattr(module, "base_model_prefix"):
            continue
        if pretrained.base_model is module:
            own = getattr(pretrained.config, "base_model_tp_plan", None) or {}
            patterns |= {f"{path}.{pattern}".lstrip("."): style for pattern, style in own.items()}
        elif getattr(pretrained.base_model.config, "base_model_tp_plan", None):
            table, head = pretrained.get_input_embeddings(), pretrained.get_output_embeddings()
            if type(table) is nn.Embedding and type(head) is nn.Linear and table.weight is not head.weight:
                patterns |= dict.fromkeys((paths[table], paths[head]), "colwise_gather_output")
    return patterns
