"""How a language model's next token is chosen, and where its text stops."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # At zero, the likeliest token is taken.
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()

    def choose(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        """Nucleus sampling: from the fewest tokens whose probabilities add up to `top_p`."""
        if self.temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")
        weights = np.exp((logits[order].astype(np.float64) - logits.max()) / self.temperature)
        totals = weights.cumsum()
        nucleus = weights[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        return int(order[rng.choice(len(nucleus), p=nucleus / nucleus.sum())])

    def find_stop(self, text: str) -> int | None:
        """Finds where the first stop sequence begins."""
        return min((text.index(stop) for stop in self.stop if stop in text), default=None)

    @property
    def longest_unfinished_stop(self) -> int:
        """Gives the most characters that could still turn out to begin a stop text."""
        return max((len(stop) - 1 for stop in self.stop), default=0)


GREEDY = Sampling()
