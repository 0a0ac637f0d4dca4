"""Check what the user has named before any run starts: the script, its configs and the strategies."""

import difflib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from lightning_dp.strategies._lightning import StrategyRegistry

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def read_command(words: list[str], configs: list[str], is_module: bool) -> tuple[str | None, list[str], bool]:
    """The script, its arguments, and whether `fit` may have to come before them."""
    script, *own = list(dropwhile(("--", "python", "python3").__contains__, words)) or [""]
    own = own[1:] if own[:1] == ["--"] else own
    if script.lower().endswith(_CONFIG_SUFFIXES):
        script, configs = "", [*configs, script]
    elif script == "fit" or script.startswith("-"):  # LightningCLI's arguments, with no script before them
        script, own = "", [script, *own]
    if not (script or configs or own):
        raise ValueError("Name a script or a config to run, or results to --merge.")
    if script and not is_module and not Path(script).is_file():
        raise ValueError(f"There is no script '{script}'.")
    before: list[str] = []  # a config with a section for each subcommand
    after: list[str] = []
    for config in configs:
        (before if "fit" in _read_config(config) else after).extend(["--config", config])
    if "fit" in own:
        split = own.index("fit") + 1
        return script or None, [*before, *own[:split], *after, *own[split:]], False
    if before:
        return script or None, [*before, "fit", *after, *own], False
    return script or None, [*after, *own], not any(map(_names_sections, own))


def _names_sections(word: str) -> bool:
    """Whether it names a config with a section for `fit`, from which LightningCLI takes the subcommand."""
    path = word.removeprefix("--config=")
    with suppress(ValueError):  # the script will say what is wrong with its own argument
        return path.lower().endswith(_CONFIG_SUFFIXES) and "fit" in _read_config(path)
    return False


def model_class_path(arguments: list[str]) -> str | None:
    """The last that the configs among `arguments`, or a `--model` there, give."""
    found = None
    for option, value in pairwise(part for word in arguments for part in word.split("=", 1)):
        model: Any = value if option in ("--model", "--model.class_path") else None
        if option in ("--config", "-c"):
            config = _read_config(value)
            model = (config.get("fit") or config).get("model")
        found = (model.get("class_path") if isinstance(model, dict) else model) or found
    return found


def read_strategies(words: list[str]) -> dict[str, str | dict[str, Any]]:
    """By label: a name, or what a config file says of its strategy."""
    strategies: dict[str, str | dict[str, Any]] = {}
    for word in words:
        if word.lower().endswith(_CONFIG_SUFFIXES):
            is_unique = len({other for other in words if Path(other).stem == Path(word).stem}) == 1
            strategies[Path(word).stem if is_unique else word] = _strategy_in(word)
        else:
            strategies[word] = _known_name(word)
    return strategies


def strategy_names() -> list[str]:
    return ["auto", *StrategyRegistry.available_strategies()]


def _known_name(name: str) -> str:
    if name not in (known := strategy_names()):
        hint = "".join(f" Did you mean '{close}'?" for close in difflib.get_close_matches(name, known, 1))
        raise ValueError(
            f"'{name}' is neither a strategy's name nor a YAML file.{hint} "
            f"Some names: {', '.join(n for n in known if n.startswith('ldp_'))}, ddp, fsdp."
        )
    return name


def _strategy_in(path: str) -> str | dict[str, Any]:
    strategy: Any = _read_config(path)
    ignored: list[str] = []
    for section in ("fit", "trainer", "strategy"):
        if isinstance(strategy, dict) and section in strategy:
            ignored += [str(key) for key in strategy if key != section]
            strategy = strategy[section]
    if not isinstance(strategy, str) and not (isinstance(strategy, dict) and "class_path" in strategy):
        raise ValueError(f"'{path}' names no strategy. It needs `trainer.strategy`, or a `class_path`.")
    if ignored:
        print(f"Warning: only the strategy of '{path}' is used, not: {', '.join(ignored)}.", file=sys.stderr)
    return strategy if isinstance(strategy, str) else json.loads(json.dumps(strategy, default=str))


def _read_config(path: str) -> dict[str, Any]:
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read '{path}': {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"'{path}' is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise ValueError(f"'{path}' holds no settings.")
    return config


def listed(values: list[str] | None) -> Iterator[str]:
    """Of an option that may be repeated, and takes items separated by commas."""
    return (item.strip() for value in values or () for item in value.split(",") if item.strip())
