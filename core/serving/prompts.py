"""An embedder's prompts. Its file puts one before each text, and the input `prompt` numbers them."""

from collections.abc import Mapping
from typing import Any

from slimgate.core.serving.texts import Encoder

ROLES = ("", "query", "document")  # The file inserts the prompts of these.


def prompt_names(prompts: Mapping[str, str]) -> list[str]:
    """What the numbers after those of `ROLES` stand for. Each says that the text already begins with that prompt."""
    return sorted(prompts)


class Prompts:
    def __init__(self, encoder: Encoder, settings: Mapping[str, Any]) -> None:
        """`settings` are the architecture's `embedding`."""
        self._encoder, self._settings, self._prompts = encoder, settings, settings["prompts"]

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys([*ROLES, *self._prompts]))

    def encode(self, role: str, text: str) -> tuple[list[int], int]:
        """Gives the tokens for the file, and the number of the prompt."""
        prompt = self._prompts.get(role, "")
        if self._prompts and "prompt_at" not in self._settings:
            return self._encode_apart(prompt, text), ROLES.index(role)
        ids = self._encoder.encode([prompt + text]).ids
        if not prompt:
            return ids, ROLES.index(role)
        if role in ROLES:
            inserted = self._settings["prompt_ids"][ROLES.index(role)]
            start = self._settings["prompt_at"]
            end = start + len(inserted)
            if ids[start:end] == inserted and len(ids) > len(inserted):
                return ids[:start] + ids[end:], ROLES.index(role)
        # The end of a prompt and the start of a text may form one token, which the file could not make itself.
        return ids, len(ROLES) + prompt_names(self._prompts).index(role)

    def _encode_apart(self, prompt: str, text: str) -> list[int]:
        """A file of manifest format 1 or 2 always inserts the prompt, and needs room for the longest one."""
        gap = " " if prompt.endswith(" ") else ""  # That space belongs to the first word's token.
        return self._encoder.encode([gap + text], room=max(map(len, self._settings["prompt_ids"]))).ids
