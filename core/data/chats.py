"""Conversations, as lists of messages. They become running text through the model's own template."""

import json
from collections.abc import Callable

from slimgate.core.base.errors import InputError
from slimgate.core.data.cells import Table, literal
from slimgate.core.data.column_names import USUAL_TEXTS, find_columns
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample
from slimgate.core.serving.chat import ChatTemplate
from slimgate.core.serving.requests import BadRequest

CHAT = "chat"  # The role of a sample whose text is a conversation in JSON.


def chat_samples(table: Table, columns: Columns) -> list[Sample] | None:
    """Reads the table's chats, or gives None if it holds plain text."""
    names, named = table.columns, columns.config.text_column
    found = find_columns(names, [named or "messages"])
    if not found or (not named and find_columns(names, USUAL_TEXTS)):
        return None
    chats = {f"{table.path.name}, {place}": literal(row.get(found[0])) for place, row in table.items()}
    if named and not any(isinstance(chat, list) for chat in chats.values()):
        return None
    for where, chat in chats.items():
        if not (isinstance(chat, list) and chat and all(isinstance(x, dict) and "role" in x for x in chat)):
            raise InputError(f"{where}: {found[0]} must be a list of messages, each with a role and its content.")
    columns.roles[found[0]] = "conversation"
    return [Sample(where, None, (json.dumps(chat),), role=CHAT) for where, chat in chats.items()]


def open_template(files: dict[str, str]) -> Callable[[Sample], str]:
    """Opens the chat template in the files of a tokenizer."""
    template = ChatTemplate(files)

    def render(sample: Sample) -> str:
        try:
            return template.render(json.loads(sample.texts[0]), prompting=False)
        except BadRequest as error:
            raise InputError(f"{sample.name}: {error}.") from error

    return render
