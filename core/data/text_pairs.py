"""Find the texts that a model is to translate, summarise or otherwise rewrite, with their references."""

from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.data.cells import Table, literal
from slimgate.core.data.column_names import find_columns
from slimgate.core.data.columns import Columns, are_sentences
from slimgate.core.data.dataset import Sample
from slimgate.core.data.text_files import check_truths, files_by_split, is_plain_text, line_samples, row_samples

_SOURCES = ("source", "src", "source_text", "input", "input_text", "inputs", "article", "document", "text", "prompt")
_REFERENCES = (
    *("target", "tgt", "target_text", "targets", "reference", "output", "output_text", "translation"),
    *("summary", "highlights", "completion"),
)


class PairColumns(Columns):
    truth_names = clear_names = _REFERENCES

    @property
    def known(self) -> list[str]:
        return [*super().known, *_SOURCES, *_REFERENCES]


def list_pair_splits(root: Path, columns: Columns) -> list[list[Sample]]:
    splits = [[x for path in files for x in _read_file(path, columns)] for files in files_by_split(root, columns)]
    return check_truths(root, splits, "a reference")


def _read_file(path: Path, columns: Columns) -> list[Sample]:
    if is_plain_text(path, columns):
        return line_samples(path, columns.most_rows(path))
    table = _with_languages_apart(columns.read(path, plain_texts=False))
    source = columns.named("text_column", table) or _source_column(table)
    reference = columns.label(table, tuple(name for name in _REFERENCES if not find_columns([source], [name])))
    columns.settle(table, [source], [reference], None if reference else are_sentences)

    has_references = reference and table.distinct(reference)
    _, samples = row_samples(table, [source, reference] if reference and has_references else [source], all)
    return [sample._replace(texts=sample.texts[:1], truth=sample.texts[1:]) for sample in samples]


def _source_column(table: Table) -> str:
    """`source` may also say where a row is from, so a column of sentences comes first."""
    named = find_columns(table.columns, _SOURCES) or (table.columns if len(table.columns) == 1 else [])
    found = [column for column in named if are_sentences(table.distinct(column))] or named
    if len(found) != 1:
        raise InputError(
            f"Name the column of {table.path} that the model reads in data.text_column, and that of the references "
            f"in data.label_column. Its first row names {table.columns}."
        )
    return found[0]


def _with_languages_apart(table: Table) -> Table:
    """Hugging Face's sets hold each pair in one column, `translation`, by language. Those become columns."""
    for row in table.values():
        if isinstance(by_language := literal(row.get("translation")), dict):
            del row["translation"]
            row.update(by_language)
    return table
