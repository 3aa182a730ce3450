"""The mean probability that a language model gives to a rare word that its text has used before, such as a name.

That takes the whole context, as the last words of LAMBADA do. Such tokens are few, so perplexity hardly shows them.
For the same reason, a count of right guesses would be too noisy.
"""

from itertools import pairwise
from statistics import fmean

import torch

from slimgate.core.data.batch import IDS, Batch, Batches

_COMMON_SHARE = 0.5  # The commonest tokens, which make up so much of the text, can be guessed with no context.


class Recall:
    def __init__(self, batches: Batches) -> None:
        counts = torch.cat([batches.reader.collate(group).targets for group in batches.groups]).bincount()
        order = counts.argsort(descending=True, stable=True)
        commoner = counts[order].cumsum(0) - counts[order]
        self._common = set(order[commoner < _COMMON_SHARE * counts.sum()].tolist())
        self._probabilities: dict[str, list[float]] = {"student": [], "teacher": []}

    def add(self, batch: Batch, student: torch.Tensor, teacher: torch.Tensor) -> None:
        """Takes the logits of the batch's predictions."""
        texts = (sample.tensors[IDS][0].tolist() for sample in batch.inputs.each())
        counted = torch.tensor([counts for text in texts for counts in self._needs_recall(text)], dtype=torch.bool)
        for role, logits in (("student", student), ("teacher", teacher)):
            given = logits[counted].softmax(1).gather(1, batch.targets[counted, None])
            self._probabilities[role] += given.flatten().tolist()

    def _needs_recall(self, text: list[int]) -> list[bool]:
        """Marks each token after the first that is rare and has come before.

        One that follows the same token as before needs only to be copied.
        """
        before: dict[int, set[int]] = {}
        found = []
        for previous, token in pairwise(text):
            found.append(token not in self._common and token in before and previous not in before[token])
            before.setdefault(token, set()).add(previous)
        return found

    def mean(self, role: str) -> float | None:
        probabilities = self._probabilities[role]
        return fmean(probabilities) if probabilities else None
