"""From labels as people write them to the names of classes."""

import re
import unicodedata
from collections import Counter

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log
from slimgate.core.data.dataset import Sample

ModelLabels = list[str] | None  # Empty if the outputs have only numbers, and None if the model has no trained head.

_NO_CLASS = re.compile(r"(?i:|nan|#?n/a|null|<na>)|#[A-Z/0]+[!?]")
_NO_NUMBER = re.compile(r"NA|None|\?|(?i:-?inf|-?infinity)")  # Among words, these may well be classes.
_NUMBER = re.compile(r"[-+−]?\d{1,15}([.,]\d+)?([eE][-+]\d\d?)?")  # noqa: RUF001  A typeset minus.


def fold(name: str) -> str:
    """What all spellings of a class have in common."""
    folded = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", name).strip().casefold())
    return str(int(folded)) if folded.isdecimal() else folded


def is_missing(written: str) -> bool:
    return bool(_NO_CLASS.fullmatch(written) or _NO_NUMBER.fullmatch(written))


def name_classes(written: dict[str, str], labels: ModelLabels) -> list[str | None]:
    """The class of each label, which stands under its place. If none names a class, the data is unlabelled."""
    known, values = set(map(fold, labels or ())), set(written.values())
    unknown = {value for value in values if fold(value) not in known}
    blank, odd = set(filter(_NO_CLASS.fullmatch, unknown)), set(filter(_NO_NUMBER.fullmatch, unknown))
    if (others := values - blank - odd) and all(map(_NUMBER.fullmatch, others)):
        blank |= odd
    if blank == values:
        return [None] * len(written)
    names = {value: unicodedata.normalize("NFC", value) for value in values}
    for where, value in written.items():
        if value in blank:
            raise InputError(f"{where} is {value or 'empty'}, which is no class. Name its class, or remove it.")
        if value in unknown and not value.isdecimal() and _NUMBER.fullmatch(value):
            number = float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
            if re.search(r"[1-9]\d*,000$", value):
                raise InputError(f"{where} is {value}, which may have thousands or decimals. Write it without a comma.")
            names[value] = str(int(number)) if number.is_integer() else value
    return [names[value] for value in written.values()]


def merge_spellings(splits: list[list[Sample]], labels: ModelLabels) -> list[list[Sample]]:
    """Each class under its commonest spelling, unless the model tells the spellings apart."""
    outputs, usual, names = Counter(map(fold, labels or ())), dict[str, str](), dict[str | None, str]()
    for split in splits:
        for name, _ in Counter(x.label for x in split if x.label).most_common():
            # In an alphabet, a and A are two classes.
            apart = outputs[fold(name)] > 1 or (len(name) == 1 and name.isalpha() and not outputs[fold(name)])
            names[name] = name if apart else usual.setdefault(fold(name), name)
    if merged := [f"{written} as {name}" for written, name in names.items() if written != name]:
        log.warning("Read %d labels as other spellings of a class: %s.", len(merged), ", ".join(merged[:5]))
    return [[x._replace(label=names.get(x.label)) for x in split] for split in splits] if merged else splits


def goes_by_number(names: list[str], labels: ModelLabels) -> bool:
    """Whether a file's numbers fit the outputs better than its names, as neg and pos for NEGATIVE and POSITIVE."""
    outputs = {fold(label): output for output, label in enumerate(labels or ())}
    moved = any(outputs.get(fold(name), n) != n for n, name in enumerate(names) if not name.isdecimal())
    return labels == [] or (len(names) <= len(outputs) and not moved and not outputs.keys() >= set(map(fold, names)))
