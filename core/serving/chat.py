"""A model's chat template, as transformers renders it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from slimgate.core.serving.requests import BadRequest

_FOR_TRAINING = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # These tags only mark the assistant's text.


class ChatTemplate:
    def __init__(self, files: Mapping[str, str]) -> None:
        """Takes the files of a tokenizer."""
        settings = json.loads(files.get("tokenizer_config.json", "{}"))
        named = {key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items()}
        self.tokens = {key: x for key, x in named.items() if key.endswith("_token") and isinstance(x, str)}
        self._source = files.get("chat_template.jinja")
        self._template: Any = None

    def render(self, messages: Any, prompting: bool) -> str:
        """Applies the chat template. With `prompting`, the text ends where the assistant's turn begins."""
        if self._source is None:
            raise BadRequest("this model has no chat template, so give it plain text")
        if not (isinstance(messages, list) and messages and all(isinstance(x, dict) and "role" in x for x in messages)):
            raise BadRequest("messages must be a list, in which each has a role and its content")
        try:
            self._template = self._template or _compiled(self._source)
            return self._template.render(messages=messages, add_generation_prompt=prompting, tools=None, **self.tokens)
        except Exception as error:  # A template may raise anything.
            raise BadRequest(f"the model's chat template refuses it: {error}") from error


def _compiled(source: str) -> Any:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(_FOR_TRAINING.sub(lambda x: x[1] + ("endif" if x[2] else "if true") + x[3], source))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
