"""Chats that an instruct model writes itself, so that it is also compressed and judged on what it is used for."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache, cached
from torch.nn.utils.rnn import pad_sequence

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.tokens import Tokenization
from slimgate.core.feeding.effort import affordable_share
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries import hugging_face
from slimgate.core.serving.chat import ChatTemplate
from slimgate.core.serving.requests import BadRequest
from slimgate.core.structure.compact import shared_copy

_PROMPTS = Path(__file__).with_name("chat_prompts.txt").read_text(encoding="utf-8").splitlines()
_REPORTED_EVERY = 5  # One in so many prompts is kept for the report. Those are never trained on.
REPORTED_PROMPTS = _PROMPTS[::_REPORTED_EVERY]
_TRAINED_PROMPTS = [prompt for prompt in _PROMPTS if prompt not in REPORTED_PROMPTS]
_FEWEST_CHATS = 8
_AT_ONCE = 80
_TEMPERATURE = 0.8
_LEAST_ANSWER = 4  # This counts tokens.


class Chat(NamedTuple):
    prompt: str
    opening: list[int]  # The prompt's tokens, in the chat template.
    answer: list[int]


def affordable(count: int, teacher: Bundle, device: torch.device) -> int:
    return min(count, max(_FEWEST_CHATS, round(affordable_share(teacher, device) * count)))


# Most stages read these, and in one process they share them.
@cached(LRUCache(1), key=lambda teacher, device, seed: (teacher.digest, seed))
def training_chats(teacher: Bundle, device: torch.device, seed: int) -> list[list[int]]:
    """The tokens of each, up to the sequence length."""
    prompts = _TRAINED_PROMPTS[: affordable(len(_TRAINED_PROMPTS), teacher, device)]
    length = teacher.spec.preprocessing.shape[-1]
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        chats = write_chats(teacher, prompts, device, length, do_sample=True, temperature=_TEMPERATURE, top_k=50)
    if chats:
        log.info("The teacher has written %d chats, which are mixed into the training text.", len(chats))
    else:
        log.warning("No chat in the model's template fits into %d tokens, so none is trained on.", length)
    return [(chat.opening + chat.answer)[:length] for chat in chats]


def write_chats(teacher: Bundle, prompts: list[str], device: torch.device, length: int, **sampling: Any) -> list[Chat]:
    """Each has about `length` tokens, unless it ends before. Prompts that leave no room for an answer are left out."""
    tokenization = teacher.spec.preprocessing
    assert isinstance(tokenization, Tokenization)
    asked = [Chat(prompt, x, []) for prompt, x in zip(prompts, _openings(tokenization, prompts), strict=True)]
    asked = [chat for chat in asked if len(chat.opening) + _LEAST_ANSWER <= length]
    asked.sort(key=lambda chat: len(chat.opening))

    model: Any = shared_copy(teacher.model).to(device).model
    ends = end_tokens(tokenization, model.config)
    # The model's own settings may hold penalties, which a server does not apply.
    model.generation_config = hugging_face.library().GenerationConfig(
        eos_token_id=ends or None, pad_token_id=tokenization.pad_id, **sampling
    )
    chats = []
    for start in range(0, len(asked), _AT_ONCE):
        batch = asked[start : start + _AT_ONCE]
        rows = [torch.tensor(chat.opening, device=device) for chat in batch]
        ids = pad_sequence(rows, True, tokenization.pad_id, "left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, "left")
        written = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=length - ids.shape[1])
        for chat, answer in zip(batch, written[:, ids.shape[1] :].tolist(), strict=True):
            end = next((place + 1 for place, token in enumerate(answer) if token in ends), None)
            chats.append(chat._replace(answer=answer[:end]))
    return chats


def end_tokens(tokenization: Tokenization, config: Any) -> list[int]:
    """The tokenizer names the token that ends a turn, and the configuration may name others that end a text."""
    named = tokenization.bare_tokenizer().token_to_id(ChatTemplate(tokenization.files).tokens.get("eos_token", ""))
    configured = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return list(dict.fromkeys(end for end in (named, *configured) if end is not None))


def _openings(tokenization: Tokenization, prompts: list[str]) -> list[list[int]]:
    template, tokenizer = ChatTemplate(tokenization.files), tokenization.bare_tokenizer()
    try:
        texts = [template.render([{"role": "user", "content": prompt}], prompting=True) for prompt in prompts]
    except BadRequest as error:
        raise InputError(f"The teacher cannot be asked a question, as {error}. Set data.only_similar_text.") from error
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
