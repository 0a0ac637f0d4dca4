"""`lightning-dp scale`. Most runs are forked in place of a new interpreter; one is started for real."""

import csv
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_dp._compat.namespaces import register_with_pytorch_lightning
from lightning_dp.callbacks.efficiency_report import REPORT_FORMAT, summarise
from lightning_dp.callbacks.step_timing import PHASES, Tally
from lightning_dp.cli import build_parser, main
from lightning_dp.cli import scale as scale_command
from lightning_dp.cli.scale import rank
from lightning_dp.cli.scale.job import read_command
from tests.support.jobs import run_job
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
SCRIPT = str(ROOT / "tests" / "support" / "scaled_script.py")
SHORT = ("--steps=3", "--warmup-steps=2", "--output=out")
USERS_CONFIG = """
trainer:
  max_epochs: 1
  default_root_dir: mine
  logger: {class_path: CSVLogger, init_args: {save_dir: mine}}
  callbacks:
  - class_path: tests.support.scaled_script.Witness
  - {class_path: ModelCheckpoint, init_args: {dirpath: mine, every_n_train_steps: 1, save_last: true}}
  - {class_path: EarlyStopping, init_args: {monitor: val_loss, mode: max, patience: 0}}
  - {class_path: lightning_dp.ScalingEfficiency, init_args: {json_path: mine/run.json, tokens_per_sample: 10}}
  - {class_path: lightning_dp.LRScaling, init_args: {base_batch_size: 8}}
"""
FORKING_ZERO = (
    "trainer: {strategy: {class_path: lightning_dp.ZeROStrategy, init_args: {start_method: fork}}}\n"
)


class Forked(psutil.Process):
    """What `subprocess.Popen` would make of the command, without the imports."""

    def __init__(self, command, *, env, stdout, **_):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            pid = os.fork()
        if pid:
            super().__init__(pid)
            return
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ.clear()
        os.environ.update(env)
        for name in [n for n in sys.modules if n.startswith(("pytorch_lightning", "lightning_dp.pl"))]:
            del sys.modules[name]  # other tests have imported them
        register_with_pytorch_lightning()  # as a new interpreter's `import lightning_dp` would
        sys.stdout = sys.stderr = open(stdout.fileno(), "w", buffering=1)  # noqa: SIM115
        try:
            rank.main(command[3])
        except SystemExit as request:
            os._exit(request.code if isinstance(request.code, int) else 1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def forked(monkeypatch):
    stand_in = vars(subprocess) | {"Popen": Forked, "TimeoutExpired": psutil.TimeoutExpired}
    monkeypatch.setattr(scale_command, "subprocess", SimpleNamespace(**stand_in))


def scale(*words):
    """The exit code or message."""
    try:
        main(["scale", *map(str, words)])
    except SystemExit as request:
        return request.code
    return 0


def rows(folder="out"):
    with open(Path(folder, "results.csv"), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def columns(*names, folder="out"):
    return [tuple(row[name] for name in names) for row in rows(folder)]


def assert_gone(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(is_running(int(pid)) for pid in pids.split()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.usefixtures("plain_install")
def test_the_example_on_ranks_that_lightning_starts():
    examples = ROOT / "examples"
    tiny = ("--model.width=16", "--data.batch_size", "4", "--sample.length=2", "--trainer.accelerator=cpu")
    strategy = f"--strategies={examples / 'configs' / 'zero2.yaml'}"
    assert scale(*SHORT, "--devices=2", strategy, examples / "train_gpt.py", "fit", *tiny) == 0
    assert columns("strategy", "ranks", "global_batch", "learning_rate") == [("zero2", "2", "8", "0.005")]
    (row,) = rows()
    assert float(row["tokens_per_second"]) == pytest.approx(32 * float(row["samples_per_second"]))
    assert float(row["bytes_sent_per_step"]) > 0
    assert os.listdir() == ["out"]


def test_a_sweep_keeps_the_users_callbacks_and_spares_their_files(forked, capsys, monkeypatch):
    monkeypatch.setattr(scale_command, "cores", lambda: 1)
    Path("base.yaml").write_text(USERS_CONFIG)
    Path("zero.yaml").write_bytes(FORKING_ZERO.replace("\n", "\r\n").encode("utf-8-sig"))
    own = ("fit", "-c", "base.yaml", "--model.note", "steps;$x", "--ckpt_path=last")
    assert scale(*SHORT, "--devices", "2,1", "--strategies", "ddp_fork,zero.yaml", SCRIPT, *own) == 0

    assert columns("strategy", "ranks", "global_batch", "learning_rate", "scaling") == [
        (strategy, *rest, "weak")
        for strategy in ("ddp_fork", "zero")
        for rest in [("1", "8", "0.01"), ("2", "16", "0.02")]
    ]
    for one, two in (rows()[:2], rows()[2:]):
        speedup = float(two["samples_per_second"]) / float(one["samples_per_second"])
        assert (float(one["efficiency"]), float(two["efficiency"])) == pytest.approx((1, speedup / 2))
        assert float(two["tokens_per_second"]) == pytest.approx(10 * float(two["samples_per_second"]))
        assert "outnumber" in two["notes"] and "outnumber" not in one["notes"]
    assert [run["report"]["steps"] for run in json.loads(Path("out/results.json").read_text())["runs"]] == [
        3
    ] * 4
    assert Path("witness").read_text().splitlines() == [
        f"{name} steps;$x ['fit']" for name in ("DDPStrategy", "DDPStrategy", "ZeROStrategy", "ZeROStrategy")
    ]
    assert sorted(os.listdir()) == ["base.yaml", "out", "witness", "zero.yaml"]
    printed, progress = capsys.readouterr()
    assert Path("out/table.txt").read_text() in printed
    assert "[4/4] zero on 2 ranks: done" in progress and "2 ranks outnumber this machine's 1 core" in progress


@pytest.mark.quick
def test_strong_scaling_of_a_config_with_no_script(forked):
    config = {
        "model": {"class_path": "tests.support.scaled_script.Model"},
        "data": {"class_path": "tests.support.scaled_script.Data", "init_args": {"batch_size": 4}},
        "trainer": {"accelerator": "cpu", "strategy": "ddp_fork"},
    }
    Path("all.json").write_text(json.dumps(config))
    assert scale(*SHORT, "--devices=1,2,3", "--scaling=strong", "all.json") == 0
    assert columns("batch_per_rank", "global_batch", "scaling", "error") == [
        ("4", "4", "strong", ""),
        ("2", "4", "strong", ""),
        ("", "", "strong", "A batch of 4 does not divide among 3 ranks. Set --global-batch."),
    ]
    assert scale(*SHORT, "--devices=1", "--batch-option=data.size", "--config=all.json") == 1
    assert "perhaps: data.batch_size" in rows()[0]["error"]


def test_projects_that_import_pytorch_lightning(forked, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("old.py").write_text(Path(SCRIPT).read_text().replace("lightning.pytorch", "pytorch_lightning"))
    Path("zero.yaml").write_text(FORKING_ZERO.replace("lightning_dp", "lightning_dp.pl"))
    Path("base.yaml").write_text(
        USERS_CONFIG.replace("lightning_dp", "lightning_dp.pl").replace("tests.support.scaled_script", "old")
    )
    assert scale("old.py", "-c", "base.yaml", *SHORT, "--devices=2", "--strategies=zero.yaml") == 0
    assert columns("ranks", "global_batch", "learning_rate") == [("2", "16", "0.02")]
    assert Path("witness").read_text().startswith("ZeROStrategy")
    assert not Path("mine").exists() and not Path("model.pt").exists()

    Path("all.yaml").write_text(
        "{model: {class_path: old.Model}, data: old.Data, trainer: {accelerator: cpu}}"
    )
    assert scale(*SHORT, "--devices=1", "--strategies=ldp_ddp", "--global-batch=4", "all.yaml") == 0
    assert columns("global_batch", "error") == [("4", "")]


def test_a_failed_run_is_a_row_with_its_cause(forked):
    sweep = (*SHORT, "--strategies=ddp_fork")
    assert scale(*sweep, "--devices=1,2", SCRIPT, "fit", "--model.fault=raise", "--model.note=<b>no way") == 0
    assert columns("status", "error") == [("ok", ""), ("failed", "ValueError: <b>no way")]
    assert "Traceback" in Path("out/logs/ddp_fork-2.log").read_text()

    assert scale(*sweep, "--devices=1", SCRIPT, "fit", "--model.depth=3") == 1
    assert "depth" in rows()[0]["error"]
    scripts = {
        "print('hello')": "without calling `Trainer.fit`",
        "import os; os.kill(os.getpid(), 9)": "lack of memory",
    }
    for source, cause in scripts.items():
        Path("other.py").write_text(source)
        assert scale(*sweep, "--devices=1", "other.py") == 1
        assert cause in rows()[0]["error"]


def test_a_timeout_ends_all_that_the_run_started(forked):
    Path("slow.py").write_text(
        "import subprocess as s\np = s.Popen(['sleep', '600'])\nprint(p.pid)\np.wait()"
    )
    assert scale(*SHORT, "--devices=1", "--timeout=2", "slow.py") == 1
    assert "Timed out after 2 s" in rows()[0]["error"]
    assert_gone(Path("out/logs/as_configured-1.log").read_text())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_finished_rows(forked, number):
    def interrupt():
        while not Path("pids").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), number)

    def sweep():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        code = scale(*SHORT, "--devices=1,2,3", "--strategy=ddp_fork", SCRIPT, "fit", "--model.fault=hang")
        assert_gone(Path("pids").read_text())
        return code, columns("ranks", "status")

    assert run_ranks(None, sweep) == [(130, [("1", "ok")])]


def test_one_command_on_each_of_two_nodes(forked):
    port = find_free_network_port()

    def node(number):
        os.environ.update(SLURM_NODEID=str(number), SLURM_NTASKS="2", SLURM_PROCID=str(number))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.exit(scale(*SHORT, "--num-nodes=2", "--devices=1", "--strategy=ldp_ddp", SCRIPT))

    assert run_job(lambda: node(0), lambda: node(1)) == [0, 0]
    assert columns("ranks", "nodes", "global_batch") == [("2", "2", "16")]


# Merging and the outputs, on reports with known figures


def report_of(ranks, seconds, batch=8):
    tallies = [Tally(number) for number in range(ranks)]
    for tally in tallies:
        tally.add(dict.fromkeys(PHASES, seconds / len(PHASES)), sent=1000, samples=batch, tokens=0)
    settings = {"baseline": None, "scaling": "weak", "estimates": set(), "knows_bytes": True}
    known = {"format": REPORT_FORMAT, "strategy": "Mine", "device": "cuda", "threads": 1, "nodes": 1}
    return (
        known
        | {"learning_rate": 0.1}
        | summarise(tallies, ranks=ranks, ranks_per_batch=1, ranks_per_step=ranks, **settings)
    )


def save_job(name, *runs):
    Path(name).mkdir()
    runs = [
        {"strategy": strategy, "ranks": ranks, "nodes": 1, "scaling": "weak"}
        | ({"error": outcome} if isinstance(outcome, str) else {"report": report_of(ranks, outcome)})
        for strategy, ranks, outcome in runs
    ]
    Path(name, "results.json").write_text(json.dumps({"format": "lightning-dp scale", "runs": runs}))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_jobs_merge_and_their_text_stays_text():
    name, cause = '=HYPERLINK("x")</title><script>', "@<img src=x>\x1b[2J"
    save_job("first", ("a", 1, 1.0), ("a", 8, "out of memory"), (name, 4, cause))
    save_job("second", ("a", 8, 1.25), (name, 1024, 2.0))
    Path("own.json").write_bytes(json.dumps(report_of(4, 0.5, batch=2)).encode("utf-16"))
    assert scale("--merge", "first", "second/results.json", "own.json", "first", "-o", "out") == 0
    assert columns("strategy", "ranks", "efficiency", "scaling", "baseline", "error") == [
        ("a", "1", "1.0", "weak", "a on 1 rank", ""),
        ("a", "8", "0.8", "weak", "a on 1 rank", ""),
        (f"'{name}", "4", "", "weak", "", "'@<img src=x> [2J"),
        (f"'{name}", "1024", "0.5", "weak", "a on 1 rank", ""),
        ("Mine", "4", "0.5", "strong", "a on 1 rank", ""),
    ]
    page = Page("out/report.html")
    assert page.tags.count("svg") == 3 and page.tags.count("circle") == 8
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert name in page.text and "failed: @<img src=x>" in page.text
    assert "\x1b" not in Path("out/table.txt").read_text()

    assert scale("--merge", "out/results.csv", "-o", "again") == 0
    assert rows("again") == rows()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("S", ([], True)),
        ("S --steps 3 -o x", (["--steps", "3", "-o", "x"], True)),
        ("S --config=sections.yaml", (["--config=sections.yaml"], False)),
        ("-- python S -- fit", (["fit"], False)),
        ("flat.yaml --model.x=1", (["--config", "flat.yaml", "--model.x=1"], True)),
        ("flat.yaml fit --model.x=1", (["fit", "--config", "flat.yaml", "--model.x=1"], False)),
        ("fit -c flat.yaml", (["fit", "-c", "flat.yaml"], False)),
        ("sections.yaml", (["--config", "sections.yaml", "fit"], False)),
    ],
)
def test_what_the_script_is_given(words, expected):
    Path("S").touch()
    Path("flat.yaml").write_text("trainer: {}")
    Path("sections.yaml").write_text("fit: {}")
    assert read_command(words.split(), [], is_module=False)[1:] == expected


@pytest.mark.parametrize(
    ("words", "command"),
    [
        ("--devices 1 2 --strategies ddp ldp_ddp --steps 3 S fit --steps 9", "S fit --steps 9"),
        ("S fit -c a.yaml --devices 1 2 --x 4 --strategies ddp ldp_ddp --steps=3", "S fit -c a.yaml --x 4"),
        ("--steps 3 --strategies=ddp,ldp_ddp S --devices 1,2 -- fit --steps 9", "S fit --steps 9"),
    ],
)
def test_lists_take_spaces_and_the_options_may_follow_the_script(words, command):
    given = build_parser().parse_args(["scale", *words.split()])
    scale_command.settle_options(given)
    assert (given.devices, ",".join(given.strategies), given.steps) == ([1, 2], "ddp,ldp_ddp", 3)
    assert given.command == command.split()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a script"),
        ("--devices 1 2 missing.py", "no script 'missing.py'"),
        ("--strategies ldp_zero S", "Did you mean 'ldp_zero"),
        ("--strategies other.json S", "names no strategy"),
        ("broken.yaml", "not valid YAML"),
        ("--num-nodes 2 S", "needs MASTER_ADDR"),
        ("--scaling weak --global-batch 8 S", "for --scaling strong"),
        ("--merge missing", "Cannot read 'missing'"),
        ("--merge other.json", "results of neither"),
        ("--merge damaged.json", "data_seconds='1'"),
        ("-o S S", "Not a directory"),
    ],
)
def test_bad_input_names_its_cause_before_any_run(words, message, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    Path("S").touch()
    Path("broken.yaml").write_text("trainer: [")
    Path("other.json").write_text('{"trainer": {}}')
    Path("damaged.json").write_text(json.dumps(report_of(1, 1.0) | {"data_seconds": "1"}))
    assert message in scale(*words.split())
    assert not Path("scaling").exists()
