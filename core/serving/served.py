"""What the answers of all tasks are built on: a bundle's manifest, its tokenizer and its graphs."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from slimgate.core.serving.graphs import MAIN, Graphs
from slimgate.core.serving.requests import BadRequest, Request, as_requests
from slimgate.core.serving.texts import TextTokenizer

Arrays = dict[str, np.ndarray]
Answer = dict[str, Any]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def noting_cut(answer: Answer, is_cut: bool) -> Answer:
    """The key is absent where the whole text was read."""
    return answer | {"truncated": True} if is_cut else answer


class Served(ABC):
    fields: ClassVar[tuple[str, ...]]  # A request may have these fields. The first is what a bare value stands for.
    prepared_together: ClassVar = 16  # Samples, rounded up to whole batches.

    def __init__(self, folder: Path, graphs: Graphs, batch_size: int) -> None:
        """Samples run in batches of the size that was timed and scored."""
        self.manifest = json.loads((folder / "manifest.json").read_bytes())
        self.rules, self.labels = self.manifest["preprocessing"], self.manifest["labels"]
        self.files = {x: (folder / x).read_bytes().decode() for x in TOKENIZER_FILES if x in self.manifest["files"]}
        self.graphs, self.session, self._batch_size = graphs, graphs[MAIN], batch_size
        if self.files:
            self.encoder = TextTokenizer(self.files["tokenizer.json"], self.rules)

    def predict(self, data: Any, shared: Request | None = None) -> list[Answer]:
        """One answer for each sample. `shared` has fields for those that lack them.

        A prepared image is hundreds of times as large as a thumbnail's file, so only a few samples are held at a time.
        """
        requests, answers = as_requests(data, self.fields[0]), []
        together = math.ceil(self.prepared_together / self._batch_size) * self._batch_size
        for start in range(0, len(requests), together):
            numbered = enumerate(requests[start : start + together], start=start + 1)
            answers += self.answer([self._prepare_sample(number, request, shared) for number, request in numbered])
        return answers

    def _prepare_sample(self, number: int, request: Request, shared: Request | None) -> Any:
        request = (shared or {}) | {name: value for name, value in request.items() if value is not None}
        if unknown := [name for name in request if name not in self.fields]:
            raise BadRequest(f"This model takes {', '.join(self.fields)}, and not {unknown[0]}.")
        try:
            return self.prepare(request)
        except BadRequest as error:
            raise BadRequest(f"Sample {number}: {error}.") from error

    def check_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:  # noqa: B027  Only pixels have a usual range.
        """Refuses tensors that a client has plainly not prepared as the model needs."""

    @abstractmethod
    def prepare(self, request: Request) -> Any: ...

    @abstractmethod
    def answer(self, prepared: list[Any]) -> list[Answer]: ...

    def run(self, rows: Sequence[Arrays]) -> Iterator[tuple[np.ndarray, ...]]:
        """Takes the inputs of each row, without a batch axis, and yields its outputs.

        Those of tokens may end in padding.
        """
        for start in range(0, len(rows), self._batch_size):
            batch = rows[start : start + self._batch_size]
            inputs = {name: self._stacked(name, [row[name] for row in batch]) for name in batch[0]}
            yield from zip(*self.session.run(None, inputs), strict=True)

    def tokens(self, ids: Sequence[int] | np.ndarray, types: Sequence[int] | np.ndarray) -> Arrays:
        row = {"input_ids": np.array(ids, np.int64), "attention_mask": np.ones(len(ids), np.int64)}
        return row | ({"token_type_ids": np.array(types, np.int64)} if self.rules["token_types"] else {})

    def _stacked(self, name: str, rows: list[np.ndarray]) -> np.ndarray:
        if len(rows) == 1:
            return rows[0][None]
        if rows[0].ndim == 1:
            longest, filler = max(map(len, rows)), self.rules["pad_id"] if name == "input_ids" else 0
            rows = [np.pad(row, (0, longest - len(row)), constant_values=filler) for row in rows]
        return np.stack(rows)
