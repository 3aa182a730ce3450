"""The names under which columns are found."""

import functools
import re
from collections.abc import Collection, Iterable
from itertools import chain

USUAL_PAIRS = (
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
USUAL_TEXTS = ("text", "sentence", "review", "content")
USUAL_LABELS = ("label", "labels", "class", "category", "target", "sentiment")
USUAL_QUERIES, USUAL_PASSAGES = ("query", "question"), ("passage", "document", "doc")
USUAL_SCORES = ("score", "similarity", "similarity_score", "relevance")
USUAL_SETS, USUAL_NUMBERS = ("labels", "tags"), ("label", "labels", "target", "value", "rating")
USUAL_WORDS = ("tokens", "words", "token", "word")
USUAL_TAGS = ("ner_tags", "tags", "labels", "ner", "label", "ner_tag", "tag")
USUAL_ANSWERS = ("answers", "answer", "answer_text")
USUAL_IMAGES = ("path", "file", "file_name", "filename", "filepath", "file_path", "image", "image_path", "img")
TEXT_COLUMNS = (*USUAL_TEXTS, *USUAL_QUERIES, *chain(*USUAL_PAIRS))
KNOWN_COLUMNS = (*TEXT_COLUMNS, *USUAL_LABELS, *USUAL_IMAGES, *USUAL_WORDS, "query_id", "corpus_id")

# These match the last word of a name, as in `user_id` and `reviewDate`.
_METADATA = re.compile(
    r"|[a-z]*idx|q?id|[pdu]id|[gu]uid|key|hash|index|row|no|nr|unnamed|source|origin|domain|genre|dataset|split|set|fold"
    r"|date|time|timestamp|year|month|day|at|created|updated|version|lang|language|locale|country|city|location"
    r"|url|uri|link|path|file|filename|author|user|username|name|email|annotator|licen[cs]e|meta|metadata"
    r"|title|headline|summary|notes?|comments?|length|len|count|width|height"
)
_OF_A_CLASS = {"label", "labels", "class", "category", "target"}  # As in `label_id` and `class_name`.
_SURELY_TRUTH = re.compile(r"gold|golden|truth|true|actual|correct|selected|relevant|judge?ment")


def find_columns(columns: Iterable[str], names: Iterable[str | None]) -> list[str]:
    """Those of the names that are there, as the table spells them."""
    spelled = {simplify(column): column for column in columns}
    return list(dict.fromkeys(spelled[name] for name in map(simplify, filter(None, names)) if name in spelled))


def query_columns(names: Collection[str]) -> list[str]:
    """Of the query and the passage, or none."""
    found = [column for usual in (USUAL_QUERIES, USUAL_PASSAGES) for column in find_columns(names, usual)[:1]]
    return found if len(found) == 2 else []


@functools.lru_cache(4096)
def simplify(column: str) -> str:
    """What `Sentence 1`, `sentence_1` and `sentence1` have in common."""
    return re.sub(r"_(?=\d$)", "", re.sub(r"[\s-]+", "_", column.strip())).casefold()


def words_of(name: str) -> list[str]:
    """Of `TrainData`, `train_data` and `train-data-2` alike."""
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", name)]


def is_metadata(column: str) -> bool:
    last = "".join(words_of(column)[-1:])
    return bool(_METADATA.fullmatch(last)) and not names_truth(column) and not names_class(column)


def names_class(column: str) -> bool:
    return not _OF_A_CLASS.isdisjoint(words_of(column))


def names_truth(column: str) -> bool:
    return any(map(_SURELY_TRUTH.fullmatch, words_of(column)))
