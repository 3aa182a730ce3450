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


def seen_in(splits: Iterable[Split], before: bytes = b"") -> bytes:
    """What a bundle keeps of the samples that shaped it, and of those that shaped the model that it began with."""
    now = {x for split in splits for own in split.fingerprints for x in own.split()}
    return bytes.fromhex("".join(sorted(now | _fingerprints_in(before))))


def _fingerprints_in(seen: bytes) -> set[str]:
    return {seen[start : start + _BYTES].hex() for start in range(0, len(seen), _BYTES)}


def without_seen(split: Split, seen: bytes) -> Split:
    """The samples that have no part among those of `seen_in`. There may be none."""
    unseen = unseen_part(split, seen)
    if dropped := len(split.samples) - len(unseen.samples):
        log.warning("%d of %d samples are not scored, as the model was made with them.", dropped, len(split.samples))
    return unseen


def unseen_part(split: Split, seen: bytes) -> Split:
    """The same without a warning, for a split of which most is expected to be known."""
    known = _fingerprints_in(seen)
    dropped = {place for place, own in enumerate(split.fingerprints) if not known.isdisjoint(own.split())}
    if not dropped:
        return split
    kept = [place for place in range(len(split.samples)) if place not in dropped]
    samples, fingerprints = [split.samples[x] for x in kept], [split.fingerprints[x] for x in kept]
    digest = hash_parts([split.digest, str(kept)])
    return split.model_copy(update={"samples": samples, "fingerprints": fingerprints, "digest": digest})
