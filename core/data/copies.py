"""Fingerprints, by which a sample is known again in another split or file, and by a stored model."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log
from slimgate.core.data.dataset import Split

_BYTES = 8
_UNSEEN = re.compile(r"[\s\xad\u200b-\u200f\u2060\ufeff]+")
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def fingerprint(*texts: str) -> str:
    """Texts that differ only in spaces, case, Unicode form or the style of quotes and dashes have the same one."""
    plain = _UNSEEN.sub("", unicodedata.normalize("NFKC", "\0".join(texts))).casefold().translate(_PLAIN_MARKS)
    return hashlib.sha256(plain.encode()).hexdigest()[: 2 * _BYTES]


def seen_in(splits: Iterable[Split]) -> bytes:
    """What a bundle keeps of the samples that shaped it."""
    return bytes.fromhex("".join(sorted({x for split in splits for own in split.fingerprints for x in own.split()})))


def without_seen(split: Split, seen: bytes) -> Split:
    """The samples that have no part among those of `seen_in`. There may be none."""
    known = {seen[start : start + _BYTES].hex() for start in range(0, len(seen), _BYTES)}
    dropped = {place for place, own in enumerate(split.fingerprints) if not known.isdisjoint(own.split())}
    if not dropped:
        return split
    log.warning("%d of %d samples are not scored, as the model was made with them.", len(dropped), len(split.samples))
    kept = [place for place in range(len(split.samples)) if place not in dropped]
    samples, fingerprints = [split.samples[x] for x in kept], [split.fingerprints[x] for x in kept]
    digest = hash_parts([split.digest, str(kept)])
    return split.model_copy(update={"samples": samples, "fingerprints": fingerprints, "digest": digest})
