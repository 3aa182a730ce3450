"""How often a language model guesses a rare word that its text has used before, such as a name.

That takes the whole context, as the last words of LAMBADA do. It suffers from rounding well before perplexity shows
much, since such tokens are few.
"""

from itertools import pairwise

import torch

from slimgate.core.data.batch import IDS, Batch, Batches

_COMMON_SHARE = 0.5  # The commonest tokens, which make up so much of the text, can be guessed with no context.


class Recall:
    def __init__(self, batches: Batches) -> None:
        counts = torch.cat([batches.reader.collate(group).targets for group in batches.groups]).bincount()
        order = counts.argsort(descending=True, stable=True)
        commoner = counts[order].cumsum(0) - counts[order]
        self._common = set(order[commoner < _COMMON_SHARE * counts.sum()].tolist())
        self._hits: dict[str, list[bool]] = {"student": [], "teacher": []}

    def add(self, batch: Batch, student: torch.Tensor, teacher: torch.Tensor) -> None:
        """Takes the logits of the batch's predictions."""
        texts = (sample.tensors[IDS][0].tolist() for sample in batch.inputs.each())
        counted = torch.tensor([counts for text in texts for counts in self._needs_recall(text)], dtype=torch.bool)
        for role, logits in (("student", student), ("teacher", teacher)):
            self._hits[role] += (logits[counted].argmax(1) == batch.targets[counted]).tolist()

    def _needs_recall(self, text: list[int]) -> list[bool]:
        """For each token after the first. One that follows the same token as before needs only to be copied."""
        before: dict[int, set[int]] = {}
        found = []
        for previous, token in pairwise(text):
            found.append(token not in self._common and token in before and previous not in before[token])
            before.setdefault(token, set()).add(previous)
        return found

    def share(self, role: str) -> float | None:
        hits = self._hits[role]
        return sum(hits) / len(hits) if hits else None
