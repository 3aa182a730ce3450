"""From texts to the tensors that a model expects."""

from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import pad_sequence

from slimgate.core.base.errors import needs_extra
from slimgate.core.base.record import Record
from slimgate.core.data.batch import IDS, MASK, TYPES, Inputs

TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (TOKENIZER, "tokenizer_config.json", "chat_template.jinja")


class Tokenization(Record):
    size_key: ClassVar = "sequence_length"  # Of the workload.

    sequence_length: int  # Longer texts are cut, and a language model reads windows of this length.
    vocabulary_size: int
    pad_id: int
    token_types: bool
    files: dict[str, str] = {}  # In a bundle these stand beside the manifest, not in it.

    @property
    def shape(self) -> tuple[int]:
        return (self.sequence_length,)

    def open_tokenizer(self, truncate: bool) -> Any:
        with needs_extra("transformers"):
            from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.files[TOKENIZER])
        tokenizer.no_padding()
        if truncate:
            tokenizer.enable_truncation(self.sequence_length)
        else:
            tokenizer.no_truncation()
        return tokenizer

    def pad(self, ids: list[list[int]], types: list[list[int]] | None = None) -> Inputs:
        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, value)

        tensors = {IDS: padded(ids, self.pad_id), MASK: padded([[1] * len(row) for row in ids], 0)}
        if self.token_types:
            tensors[TYPES] = padded(types, 0) if types else torch.zeros_like(tensors[IDS])
        return Inputs(tensors)

    def example(self, batch_size: int, ragged: bool = False) -> Inputs:
        """Random tokens at the full length or, for checks, a few of uneven lengths."""
        shape = (batch_size, min(12, self.sequence_length - 1) if ragged else self.sequence_length)
        rows = torch.randint(self.vocabulary_size, shape, generator=torch.Generator().manual_seed(0)).tolist()
        ids = [row[: max(2, len(row) - 3 * index)] for index, row in enumerate(rows)] if ragged else rows
        return self.pad(ids, [[int(2 * place >= len(row)) for place in range(len(row))] for row in ids])
