"""Reads conversations from a JSON Lines file, and masks every token that the assistant does not write."""

import json
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from lightning.pytorch import LightningDataModule
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, PreTrainedTokenizerBase

IGNORED = -100  # the label that transformers leaves out of the loss
Messages = list[dict[str, str]]
Example = tuple[list[int], list[int]]  # tokens and labels


def parse(line: str) -> Messages:
    match json.loads(line):
        case {"messages": _, "prompt": _} | {"messages": _, "completion": _}:
            raise ValueError('it has "messages" as well as "prompt" or "completion"; keep one form')
        case {"prompt": str(prompt), "completion": str(completion)}:
            return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        case {"messages": list(messages)} if all(map(_is_message, messages)):
            return messages
    raise ValueError(
        'expected {"prompt": "...", "completion": "..."} or {"messages": [{"role": "...", "content": "..."}]}'
    )


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def render(tokenizer: PreTrainedTokenizerBase, messages: Messages, for_answer: bool = False) -> str:
    """Write a conversation in the model's chat template or, for a base model, a message to a line."""
    if tokenizer.chat_template is not None:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=for_answer))
    ends = {"assistant": tokenizer.eos_token}
    lines = "".join(message["content"] + ends.get(message["role"], "\n") for message in messages)
    return (tokenizer.bos_token or "") + lines


def encode(tokenizer: PreTrainedTokenizerBase, messages: Messages, max_length: int) -> Example:
    text, answers = render(tokenizer, messages), []
    for turn, message in enumerate(messages):
        if message["role"] == "assistant" and turn > 0:
            before = render(tokenizer, messages[:turn], for_answer=True)
            after = render(tokenizer, messages[: turn + 1])
            if not (text.startswith(after) and after.startswith(before)):
                raise ValueError("the chat template rewrites earlier turns, so the answers cannot be found")
            answers.append(range(len(before), len(after)))
    if not answers:
        raise ValueError("it has no answer by the assistant to train on")
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = encoding["input_ids"]
    if len(tokens) > max_length:
        raise ValueError(f"it has {len(tokens)} tokens; shorten it, or raise data.max_length ({max_length})")
    is_answer = [any(end - 1 in answer for answer in answers) for _, end in encoding["offset_mapping"]]
    return tokens, [token if counts else IGNORED for token, counts in zip(tokens, is_answer, strict=True)]


def read_examples(path: str, tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Example]:
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from error
    except UnicodeError as error:
        raise ValueError(f"{path!r} is not UTF-8 text; save it as UTF-8") from error
    examples = []
    for number, line in enumerate(lines, 1):
        try:
            examples += [encode(tokenizer, parse(line), max_length)] if line.strip() else []
        except json.JSONDecodeError as error:
            problem = f"it is not one JSON object ({error.msg}, column {error.colno})"
            raise ValueError(f"{path!r}, line {number}: {problem}") from error
        except (ValueError, TemplateError) as error:
            raise ValueError(f"{path!r}, line {number}: {error}") from error
    return examples


def collate(examples: list[Example]) -> dict[str, Any]:
    """Pad on the right, where a causal model needs no attention mask to ignore the padding."""
    tokens, labels = ([torch.tensor(row) for row in rows] for rows in zip(*examples, strict=True))
    padded_labels = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "labels": padded_labels,
        "answer_tokens": int((padded_labels[:, 1:] != IGNORED).sum()),  # Nothing predicts the first token.
    }


class Conversations(LightningDataModule):
    """Trains on a JSON Lines file, and validates on its last lines.

    Args:
        path: The file. Each line has "prompt" and "completion", or "messages".
        tokenizer: A name on the Hugging Face Hub, or a folder.
        max_length: The most tokens that a conversation may have.
        batch_size: Conversations in a batch, on each rank.
        validation_size: How many conversations are held out.
    """

    def __init__(
        self,
        path: str,
        tokenizer: str,
        max_length: int = 1024,
        batch_size: int = 4,
        validation_size: int = 16,
    ) -> None:
        super().__init__()
        for name, size in {"batch_size": batch_size, "validation_size": validation_size}.items():
            if size < 1:
                raise ValueError(f"data.{name} must be at least 1, not {size}")
        self.batch_size = batch_size
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        # Read here and not in setup(), so that a bad file fails before other ranks are launched.
        examples = read_examples(path, self.tokenizer, max_length)
        if len(examples) <= validation_size:
            raise ValueError(
                f"{path!r} has {len(examples)} conversations, which leaves none to train on; add more, or "
                f"lower data.validation_size ({validation_size})"
            )
        self.training: Any = examples[:-validation_size]
        self.validation: Any = examples[-validation_size:]

    def train_dataloader(self) -> DataLoader[Example]:
        return DataLoader(self.training, self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self) -> DataLoader[Example]:
        return DataLoader(self.validation, self.batch_size, collate_fn=collate)
