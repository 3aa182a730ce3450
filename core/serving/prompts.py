"""An embedder's prompts. Its file puts one before each text, and the input `prompt` numbers them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from slimgate.core.serving.texts import TextTokenizer

ROLES = ("", "query", "document")  # The file inserts the prompts of these.


def prompt_names(prompts: Mapping[str, str]) -> list[str]:
    """What the numbers after those of `ROLES` stand for. Each says that the text already begins with that prompt."""
    return sorted(prompts)


class Prompted(NamedTuple):
    ids: list[int]  # These go to the file.
    prompt: int
    is_cut: bool


class Prompts:
    def __init__(self, encoder: TextTokenizer, settings: Mapping[str, Any]) -> None:
        """`settings` are the architecture's `embedding`."""
        self._encoder, self._settings, self._prompts = encoder, settings, settings["prompts"]

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys([*ROLES, *self._prompts]))

    def encode(self, role: str, text: str) -> Prompted:
        prompt = self._prompts.get(role, "")
        if self._prompts and "prompt_at" not in self._settings:
            return self._encode_apart(role, prompt, text)
        encoded = self._encoder.encode([prompt + text])
        ids, is_cut = encoded.ids, self._encoder.is_cut([prompt + text], encoded)
        if not prompt:
            return Prompted(ids, ROLES.index(role), is_cut)
        if role in ROLES:
            inserted = self._settings["prompt_ids"][ROLES.index(role)]
            start = self._settings["prompt_at"]
            end = start + len(inserted)
            if ids[start:end] == inserted and len(ids) > len(inserted):
                return Prompted(ids[:start] + ids[end:], ROLES.index(role), is_cut)
        # The end of a prompt and the start of a text may form one token, which the file could not make itself.
        return Prompted(ids, len(ROLES) + prompt_names(self._prompts).index(role), is_cut)

    def _encode_apart(self, role: str, prompt: str, text: str) -> Prompted:
        """A file of manifest format 1 or 2 always inserts the prompt, and needs room for the longest one."""
        gap = " " if prompt.endswith(" ") else ""  # That space belongs to the first word's token.
        encoded = self._encoder.encode([gap + text], room=max(map(len, self._settings["prompt_ids"])))
        return Prompted(encoded.ids, ROLES.index(role), self._encoder.is_cut([text], encoded))
