"""Conversations, as lists of messages. They become running text through the model's own template."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError, first_line, needs_extra
from slimgate.core.data.column_names import USUAL_TEXTS, find_columns
from slimgate.core.data.columns import header, literal
from slimgate.core.data.dataset import Sample
from slimgate.core.data.tables import Table

CHAT = "chat"  # The role of a sample whose text is a conversation in JSON.


def chat_samples(path: Path, table: Table, named: str | None) -> list[Sample] | None:
    """None if the table holds plain text."""
    names = header(table)
    found = find_columns(names, [named or "messages"])
    if not found or (not named and find_columns(names, USUAL_TEXTS)):
        return None
    chats = {f"{path.name}, {place}": literal(row.get(found[0])) for place, row in table.items()}
    if named and not any(isinstance(chat, list) for chat in chats.values()):
        return None
    for where, chat in chats.items():
        if not (isinstance(chat, list) and chat and all(isinstance(x, dict) and "role" in x for x in chat)):
            raise InputError(f"{where}: {found[0]} must be a list of messages, each with a role and its content.")
    return [Sample(where, None, (json.dumps(chat),), role=CHAT) for where, chat in chats.items()]


def open_template(files: dict[str, str]) -> Callable[[Sample], str]:
    """From the files of a tokenizer."""
    with needs_extra("transformers"):
        from transformers import PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
    if not tokenizer.chat_template:
        raise InputError("The data holds conversations, and this model has no chat template. Give it plain text.")

    def render(sample: Sample) -> str:
        try:
            return tokenizer.apply_chat_template(json.loads(sample.texts[0]), tokenize=False)
        except Exception as error:  # A template may raise anything.
            raise InputError(f"{sample.name}: the model's chat template refuses it: {first_line(error)}") from error

    return render
