"""Convert weights between a transformers model's own keys and those of its files, without reading them.

The two differ for many architectures. For example, a mixture of experts keeps all experts of a layer in one
tensor, and its files have a tensor for each. transformers has the rules, but applies them to a whole model.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from lightning_dp.checkpoint.format import CheckpointError
from lightning_dp.checkpoint.streaming import LazyTensor, derive

Weights = dict[str, LazyTensor]


def from_files(model: Any, weights: Mapping[str, LazyTensor]) -> Weights:
    """The weights as `from_pretrained` would give them to the model."""
    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    expected = model.state_dict()

    def rename(key: str) -> tuple[str, str | None]:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        return (name, pattern) if name in expected else (key, None)

    return _convert(model, weights, converters, rename)


def to_files(model: Any, weights: Weights) -> Weights:
    """The weights as `save_pretrained` would write them, which is what other tools expect too."""
    rules = reversed(get_model_conversion_mapping(model, add_legacy=False))
    # Like `save_pretrained`, do not add a prefix that only some files of this architecture have.
    rules = (rule.reverse_transform() for rule in rules if type(rule).__name__ != "PrefixChange")
    renamings, converters = _by_kind(list(rules))
    converted = _convert(model, weights, converters, lambda key: rename_source_key(key, [], converters))
    renamed = {rename_source_key(key, renamings, [])[0]: tensor for key, tensor in converted.items()}
    for candidate in (renamed, weights):
        if _shapes(from_files(model, candidate)) == _shapes(weights):
            return candidate
    raise CheckpointError(f"transformers would not load the weights of {type(model).__name__} that it saves.")


def _shapes(weights: Weights) -> dict[str, Any]:
    return {key: tensor.shape for key, tensor in weights.items()}


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    return [rule for rule in rules if not isinstance(rule, WeightConverter)], converters


def _convert(
    model: Any,
    weights: Mapping[str, LazyTensor],
    converters: list[Any],
    rename: Callable[[str], tuple[str, str | None]],
) -> Weights:
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    result: Weights = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)  # the keys that are converted together

    def run(name: str, values_of: Callable[[LazyTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[next(iter(groups[name].values()))])
        for key, pattern in groups[name].items():
            converter.add_tensor(name, key, pattern, values_of(weights[key]))
        converted = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}

    for key in sorted(weights, key=dot_natural_key):
        name, pattern = rename(key)
        if pattern is None:
            result[name] = weights[key]
        else:
            groups[name][key] = pattern
    for name in groups:
        result |= derive(partial(run, name, lambda tensor: tensor.read()), run(name, LazyTensor.meta))
    return result
