"""Find out whether a text model has collapsed on subjects that its training text does not cover."""

import json
from collections.abc import Iterator

import torch

from slimgate.core.data.batch import Inputs, Reader
from slimgate.core.data.tokens import TOKENIZER, TextReader, Tokenization
from slimgate.core.feeding.unlike_text import varied_texts
from slimgate.core.models.bundle import ModelSpec
from slimgate.core.tasks.plugin import Predictor

_BATCH = 8
_QUERY_TOKENS = 8
_MOST_UNKNOWN = 0.1  # The share of unknown tokens, beyond which the model does not read English.


def kept_on_varied_text(student: Predictor, teacher: Predictor, reader: Reader, spec: ModelSpec) -> float | None:
    """Gives 1 for the teacher's own outputs, and 0 for outputs that are as far from them as their mean is.

    `reader` shows the shape of the model's samples. The result is None for a model that cannot read these texts.
    """
    task, tokenization = spec.task, spec.preprocessing
    if not (task.unlike_share and isinstance(reader, TextReader) and isinstance(tokenization, Tokenization)):
        return None
    if not _reads_english(tokenization):
        return None
    errors, variations = [], []
    for inputs in _batches(reader, tokenization):
        expected = teacher(inputs)
        errors.append(task.divergence(student(inputs), expected, 1.0))
        variations.append(task.divergence(expected.mean(0).expand_as(expected), expected, 1.0))
    return 1 - float(torch.stack(errors).mean()) / max(task.least_variation, float(torch.stack(variations).mean()))


def _reads_english(tokenization: Tokenization) -> bool:
    tokenizer = tokenization.bare_tokenizer()
    ids = tokenizer.encode(" ".join(varied_texts()), add_special_tokens=False).ids
    model = json.loads(tokenization.files[TOKENIZER])["model"]
    unknown = tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    return ids.count(unknown) < _MOST_UNKNOWN * len(ids)


def _batches(reader: TextReader, tokenization: Tokenization) -> Iterator[Inputs]:
    """The texts of a batch are cut to one length, so that their outputs have a mean at every token."""
    tokenizer = tokenization.bare_tokenizer()
    texts = sorted(varied_texts(), key=len, reverse=True)
    room = tokenization.longest_served - tokenizer.num_special_tokens_to_add(reader.reads_pairs)
    query_tokens = min(_QUERY_TOKENS, room // 2) if reader.reads_pairs else 0
    for start in range(0, len(texts) - _BATCH + 1, _BATCH):
        passages = tokenizer.encode_batch(texts[start : start + _BATCH], add_special_tokens=False)
        length = min(room - query_tokens, *map(len, passages))
        for passage in passages:
            passage.truncate(length)
        if reader.reads_pairs:
            # A query is the start of a passage. Every other passage gets its own, and the rest a neighbour's.
            queries = tokenizer.encode_batch(texts[start : start + _BATCH], add_special_tokens=False)
            for query in queries:
                query.truncate(min(query_tokens, length))
            encoded = [tokenizer.post_process(queries[n - n % 2], passage) for n, passage in enumerate(passages)]
        else:
            encoded = [tokenizer.post_process(passage) for passage in passages]
        yield reader.inputs_of([text.ids for text in encoded], [text.type_ids for text in encoded])
