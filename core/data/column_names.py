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
PLAIN_LABELS = ("cls", "label", "labels")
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

_ID = r"[a-z]*idx|[a-z]?id|[gu]uid|hash|index|row|no|nr|unnamed"
_NO_TRUTH = (
    r"date|timestamp|at|created|updated|url|uri|link|path|file|filename|email|licen[cs]e|meta|metadata|split|fold"
)
# This matches the last word of a name, as in `user_id` and `reviewDate`.
_METADATA = re.compile(
    rf"|{_ID}|{_NO_TRUTH}|key|source|origin|domain|genre|dataset|set|time|year|month|day|version|lang|language|locale"
    r"|country|city|location|author|user|username|name|annotator|title|headline|summary|notes?|comments?"
    r"|length|len|count|width|height"
)
# This matches a whole name. The id of a query or a sentence is repeated in each of its rows.
_BOOKKEEPING = re.compile(
    rf"(query|question|doc|document|passage|corpus|context|sentence|sent|word|token|image|file)?_?({_ID}|key|title|)"
    rf"|file_name|(.*_)?({_NO_TRUTH})"
)
# These words start names such as `label_id` and `class_name`.
_OF_A_CLASS = {"label", "labels", "class", "category", "target"}
_OF_A_JUDGEMENT = {*_OF_A_CLASS, "topic", "intent", "click"}
_OF_A_TEXT = {*TEXT_COLUMNS, "passage", "context", "reply", "response", "completion"}
_OF_A_SPLIT = {"split", "splits", "set", "subset", "fold", "partition", "usage"}
_SURELY_TRUTH = re.compile(r"gold|golden|truth|true|actual|correct|selected|relevant|judge?ment")


def find_columns(columns: Iterable[str], names: Iterable[str | None]) -> list[str]:
    """Gives those of the `names` that the table has, as it spells them."""
    spelled = {simplify(column): column for column in columns}
    return list(dict.fromkeys(spelled[name] for name in map(simplify, filter(None, names)) if name in spelled))


def query_columns(names: Collection[str]) -> list[str]:
    """Finds the columns of the query and the passage, or none."""
    found = [column for usual in (USUAL_QUERIES, USUAL_PASSAGES) for column in find_columns(names, usual)[:1]]
    return found if len(found) == 2 else []


@functools.lru_cache(4096)
def simplify(column: str) -> str:
    """What `Sentence 1`, `sentence_1` and `sentence1` have in common."""
    return re.sub(r"_(?=\d$)", "", re.sub(r"[\s-]+", "_", column.strip())).casefold()


def words_of(name: str) -> list[str]:
    """Splits `TrainData`, `train_data` and `train-data-2` alike."""
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", name)]


def _last_word(column: str) -> str:
    return "".join(words_of(column)[-1:])


def is_metadata(column: str) -> bool:
    """Such a column is no rival to a truth that was found."""
    is_judgement = names_truth(column) or not _OF_A_JUDGEMENT.isdisjoint(words_of(column))
    return bool(_METADATA.fullmatch(_last_word(column))) and not is_judgement


def is_bookkeeping(column: str, is_unique: bool) -> bool:
    """Such a column is not the truth even where there is no other."""
    is_id = is_unique and re.fullmatch(_ID, _last_word(column))
    return is_metadata(column) and bool(is_id or _BOOKKEEPING.fullmatch("_".join(words_of(column))))


def names_text(column: str, first: str) -> bool:
    """Whether the column is named like a text, as `reply` is, and `text2` beside `text`."""
    is_sibling = re.fullmatch(rf"{re.escape(simplify(first))}(\d|_?b)", simplify(column))
    return bool(is_sibling) or simplify(column).removeprefix("second_") in _OF_A_TEXT


def names_splits(column: str) -> bool:
    return _last_word(column) in _OF_A_SPLIT


def names_class(column: str) -> bool:
    return not _OF_A_CLASS.isdisjoint(words_of(column))


def names_truth(column: str) -> bool:
    return any(map(_SURELY_TRUTH.fullmatch, words_of(column)))
