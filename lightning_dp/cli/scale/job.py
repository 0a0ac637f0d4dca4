"""One run of a sweep: its settings, the checks made before it starts, and the cause of its failure."""

import difflib
import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from torch.multiprocessing import ProcessRaisedException

from lightning_dp._compat.lightning import StrategyRegistry

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_LONGEST_CAUSE = 500
_AFTER_TRACEBACK = re.compile(r"\n  File .*(?:\n  +.*)*\n")


@dataclass(frozen=True)
class SweepJob:
    """The settings of one run. Its ranks read them from JSON, and answer through files in `scratch`."""

    script: str | None
    """None means a plain LightningCLI, which takes its classes from the config."""
    is_module: bool
    arguments: list[str]
    implies_fit: bool
    """Whether `arguments` may lack the subcommand that most scripts need."""
    strategy: str | dict[str, Any] | None
    """A name, or a class path with arguments. None keeps the script's own."""
    devices: int
    nodes: int
    steps: int
    warmup_steps: int
    scaling: str
    global_batch: int | None
    batch_option: str | None
    scratch: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def report_file(self) -> Path:
        return Path(self.scratch, "report.json")

    @property
    def progress_file(self) -> Path:
        return Path(self.scratch, "progress")

    @property
    def cause_file(self) -> Path:
        return Path(self.scratch, "cause")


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
    before: list[str] = []  # configs with a section for each subcommand, which must precede `fit`
    after: list[str] = []
    for config in configs:
        (before if "fit" in _read_config(config) else after).extend(["--config", config])
    if "fit" in own:
        split = own.index("fit") + 1
        return script or None, [*before, *own[:split], *after, *own[split:]], False
    if before:
        return script or None, [*before, "fit", *after, *own], False
    return script or None, [*after, *own], not any(map(_is_config_with_fit, own))


def _is_config_with_fit(word: str) -> bool:
    """Whether it names a config with a section for `fit`, from which LightningCLI takes the subcommand."""
    path = word.removeprefix("--config=")
    with suppress(ValueError):  # the script will say what is wrong with its own argument
        return path.lower().endswith(_CONFIG_SUFFIXES) and "fit" in _read_config(path)
    return False


def model_class_path(arguments: list[str]) -> str | None:
    """The model's class path, from the last config or `--model` among `arguments` that gives one."""
    found = None
    for option, value in pairwise(part for word in arguments for part in word.split("=", 1)):
        model: Any = value if option in ("--model", "--model.class_path") else None
        if option in ("--config", "-c"):
            config = _read_config(value)
            model = (config.get("fit") or config).get("model")
        found = (model.get("class_path") if isinstance(model, dict) else model) or found
    return found


def read_strategies(words: list[str]) -> dict[str, str | dict[str, Any]]:
    """Map each strategy's label to its name, or to the `strategy` section of its config file."""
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


def split_commas(values: list[str] | None) -> Iterator[str]:
    """The items of an option that may be repeated, and that takes lists separated by commas."""
    return (item.strip() for value in values or () for item in value.split(",") if item.strip())


class RunError(Exception):
    """Says in one line why a run has no result."""

    def __init__(self, cause: str) -> None:
        line = " ".join(re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", cause).split()).removeprefix("error: ")
        super().__init__(line if len(line) <= _LONGEST_CAUSE else line[:_LONGEST_CAUSE] + "...")


def record_error(job: SweepJob, error: BaseException) -> None:
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, ProcessRaisedException):  # it holds the whole traceback of a spawned rank
        cause = _AFTER_TRACEBACK.split(str(error))[-1]
    record_cause(job, cause)


def record_cause(job: SweepJob, cause: str) -> None:
    """Record why the run failed. Only the first rank to fail writes, since the rest fail because of it."""
    with suppress(FileExistsError), job.cause_file.open("x", encoding="utf-8", errors="replace") as file:
        file.write(cause)


def guess_cause(code: int | None, log: Path, timeout: float) -> str:
    """Explain a failure that no rank has recorded, from the exit code and the log."""
    if code is None:
        return f"Timed out after {timeout:g} s. If the run is only slow, raise --timeout."
    if code == 0:
        return "The script took no training step."
    text = log.read_text(encoding="utf-8", errors="replace").rstrip()
    if complaints := list(re.finditer(r"^(\S+: )?error: ", text, re.MULTILINE)):
        return text[complaints[-1].end() :]
    if raised := _AFTER_TRACEBACK.split(text)[1:]:
        return raised[-1].partition("\n")[0]
    if code == -signal.SIGKILL:
        return "A rank was killed or died without a message, perhaps for lack of memory."
    if code < 0:
        return f"Rank 0 died of a signal: {signal.strsignal(-code)}."
    return f"Exit code {code}: {''.join(text.splitlines()[-1:])}"
