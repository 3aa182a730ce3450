"""How an instruct model answers questions. Perplexity on running text does not show that."""

import torch

from slimgate.core.base.progress import track
from slimgate.core.data.tokens import Tokenization
from slimgate.core.feeding.teacher_chats import REPORTED_PROMPTS, Chat, affordable, write_chats
from slimgate.core.measure.written_texts import loops
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import ChatScores
from slimgate.core.reference.served_path import as_served, open_sessions
from slimgate.core.serving.generation import Generator
from slimgate.core.tasks.plugin import Predictor

_LONGEST_CHAT = 192  # This counts tokens, with the question.


def score_chats(
    teacher: Bundle, shipped: Bundle, actual: Predictor, expected: Predictor, device: torch.device
) -> ChatScores | None:
    """Both models answer questions that were not trained on, taking the likeliest token each time."""
    tokenization = teacher.spec.preprocessing
    if not (isinstance(tokenization, Tokenization) and tokenization.has_chat_template):
        return None
    prompts = REPORTED_PROMPTS[: affordable(len(REPORTED_PROMPTS), teacher, device)]
    served = as_served(shipped, open_sessions(shipped, device.type))
    assert isinstance(served, Generator)
    length = min(_LONGEST_CHAT, served.longest)
    if not (chats := write_chats(teacher, prompts, device, length)):
        return None

    def divergences(chat: Chat) -> tuple[float, int]:
        inputs, answer = tokenization.pad([chat.opening + chat.answer]), slice(-len(chat.answer), None)
        mean = teacher.spec.task.divergence(actual(inputs)[answer], expected(inputs)[answer], 1.0)
        return float(mean) * len(chat.answer), len(chat.answer)

    total, tokens = map(sum, zip(*map(divergences, chats), strict=True))
    # The teacher's answers were written in one batch, whose longest question has set their length.
    most = length - max(len(chat.opening) for chat in chats)
    requests = [{"messages": [{"role": "user", "content": chat.prompt}], "max_new_tokens": most} for chat in chats]
    tokenizer = tokenization.bare_tokenizer()
    return ChatScores(
        answers=len(chats),
        kl=total / tokens,
        teacher_loops=sum(loops(tokenizer.decode(chat.answer)) for chat in chats),
        student_loops=sum(loops(served.predict([request])[0]["text"]) for request in track(requests, "answering")),
    )
