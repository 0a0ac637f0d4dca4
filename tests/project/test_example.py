"""The GPT example: its data handling in process, and each of its configs as a user runs it."""

import pytest
import torch
from torch.utils.data import DistributedSampler

from examples.gpt import GPT
from examples.report import printable
from examples.text_data import IGNORED, RandomStarts, TextData, Windows, read_text, validation_windows
from tests.support.example import EXAMPLES, TEXT, run_example, run_forked, train

CONFIGS = sorted((EXAMPLES / "configs").glob("*.yaml"))


@pytest.fixture
def text_file(tmp_path):
    file = tmp_path / "my text.txt"
    file.write_bytes(TEXT.encode())
    return file


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("saved_as", "read_as"),
    [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")],
)
def test_text_reads_the_same_however_it_was_saved(text_file, newline, saved_as, read_as):
    text_file.write_bytes(TEXT.replace("\n", newline).encode(saved_as))
    assert read_text(str(text_file), read_as) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"Hello.", "too short: it has 6 bytes"),
        (TEXT.encode("cp1252"), "not utf-8 text.*--data.encoding"),
        (TEXT.encode("utf-16"), "not utf-8 text.*--data.encoding"),
        ("plain".encode("utf-16-le"), "NUL bytes.*--data.encoding"),
    ],
    ids=["empty", "blank", "short", "cp1252", "utf-16", "utf-16-le"],
)
def test_bad_text_names_its_cause(text_file, content, message):
    text_file.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        TextData(str(text_file))


def test_bad_arguments_name_their_cause(text_file, tmp_path):
    with pytest.raises(ValueError, match=r"missing\.txt.*No such file"):
        TextData(str(tmp_path / "missing.txt"))
    with pytest.raises(ValueError, match="is a folder"):
        TextData(str(tmp_path))
    with pytest.raises(ValueError, match="not a known text encoding"):
        TextData(str(text_file), encoding="utf-9")
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        TextData(str(text_file), batch_size=0)
    with pytest.raises(ValueError, match="heads must be at least 1"):
        GPT(heads=0)
    with pytest.raises(ValueError, match=r"multiple of model\.heads"):
        GPT(width=10, heads=4)


def test_resuming_on_another_text_warns(text_file):
    with pytest.warns(UserWarning, match="another text"):
        TextData().load_state_dict(TextData(str(text_file)).state_dict())


def test_builtin_text_holds_out_paragraphs_that_training_never_sees():
    data = TextData()
    train, validation = (
        bytes(tokens.tolist()).split(b"\n") for tokens in (data.train_tokens, data.val_tokens)
    )
    assert len(data.train_tokens) > 100_000
    assert not set(train[:-1]) & set(validation[1:])


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
@pytest.mark.parametrize("length", [5, 25, 30])
def test_validation_counts_each_byte_once(world_size, length):
    windows = validation_windows(torch.arange(length), context=4, world_size=world_size)
    shares = [list(DistributedSampler(windows, world_size, rank)) for rank in range(world_size)]
    inputs, targets = windows[[index for share in shares for index in share]]
    counted = targets != IGNORED
    assert sorted(targets[counted].tolist()) == list(range(1, length))
    assert torch.equal(inputs[counted] + 1, targets[counted])


def test_training_windows_differ_by_rank_and_epoch_and_repeat_on_resume():
    windows = Windows(torch.arange(1000), context=4)
    assert [part.tolist() for part in windows[995]] == [[995, 996, 997, 998], [996, 997, 998, 999]]

    def draw(rank, epoch):
        sampler = RandomStarts(windows, count=8, world_size=2, rank=rank)
        sampler.set_epoch(epoch)
        assert len(sampler) == 8
        return tuple(sampler)

    assert len({draw(0, 0), draw(1, 0), draw(0, 1), draw(1, 1)}) == 4
    assert draw(1, 1) == draw(1, 1)


def test_sample_is_safe_to_print():
    sample = "café\n".encode() + b"\x1b[2J\xff"
    assert printable(sample, "utf-8") == "café\n\ufffd[2J\ufffd"
    assert printable(sample, "ascii") == "caf?\n?[2J?"


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.stem)
def test_config_trains(config, text_file):
    # Six steps end in the middle of an epoch, where Lightning would not validate by itself.
    train(run_forked, text_file, 6, f"--config={config}")


def test_the_script_starts_its_own_ranks_and_resumes_under_another_strategy(text_file):
    perplexity, checkpoint = train(run_example, text_file, 6, f"--config={EXAMPLES / 'configs/zero2.yaml'}")
    resumed, _ = train(run_forked, text_file, 12, "--trainer.strategy=ldp_zero1", f"--ckpt_path={checkpoint}")
    assert resumed < perplexity
    assert checkpoint.exists()


@pytest.mark.usefixtures("plain_install")
def test_bad_input_is_one_line_before_ranks_start(tmp_path):
    result = run_example(tmp_path, "--data.path=missing.txt")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == "error: cannot read 'missing.txt': No such file or directory"
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "runs").exists()
