"""The names under which columns are found."""

import re
from collections.abc import Collection, Iterable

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
USUAL_IMAGES = ("path", "file", "file_name", "filename", "filepath", "file_path", "image", "image_path", "img")
KNOWN_COLUMNS = frozenset(
    {*USUAL_TEXTS, *USUAL_LABELS, *USUAL_IMAGES, *USUAL_QUERIES, *(name for pair in USUAL_PAIRS for name in pair)}
)


def find_columns(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Those of the names that are there, as the table spells them."""
    spelled = {simplify(column): column for column in columns}
    return [spelled[name] for name in map(simplify, names) if name in spelled]


def query_columns(names: Collection[str]) -> list[str]:
    """Of the query and the passage, or none."""
    found = [column for usual in (USUAL_QUERIES, USUAL_PASSAGES) for column in find_columns(names, usual)[:1]]
    return found if len(found) == 2 else []


def simplify(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip()).casefold()
