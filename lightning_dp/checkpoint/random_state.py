"""A rank's random generators, as data that `weights_only=True` loads."""

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch


def capture(device: torch.device) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    state = {"cpu": torch.get_rng_state(), "python": (version, torch.tensor(words, device="cpu"), gaussian)}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, torch.tensor(keys.tolist(), device="cpu"), *rest)
    return state


def restore(state: Mapping[str, Any], device: torch.device) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        kind, keys, *rest = state["numpy"]
        numpy.random.set_state((kind, keys.tolist(), *rest))
