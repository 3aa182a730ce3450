"""Measure importance once. No target has a say in it, so exploring and each later run ask for the same."""

from pathlib import Path

from cachetools import LRUCache

from slimgate.core.base.hashing import hash_parts
from slimgate.core.base.progress import log
from slimgate.core.config.recipe import ImportanceConfig
from slimgate.core.feeding.feed import Feed
from slimgate.core.models.bundle import Bundle
from slimgate.core.pruning.importance import Importance, measure_importance
from slimgate.core.structure.factors import Basis
from slimgate.core.training.checkpoint import load_checkpoint, save_checkpoint

# `compress` keeps no files, and its stages share the last result this way.
_in_memory: LRUCache[str, Importance] = LRUCache(1)


def cached_importance(
    teacher: Bundle, feed: Feed, config: ImportanceConfig, layers: list[str], file: Path | None
) -> Importance:
    key = hash_parts([teacher.digest, feed.data.digest, config.model_dump_json(), *layers])
    if file is None:
        if key not in _in_memory:
            _in_memory[key] = measure_importance(teacher, feed, config, layers)
        return _in_memory[key]

    stored = load_checkpoint(file)
    if stored and stored["key"] == key:
        log.info("The units were ranked before, and that ranking is used.")
        bases = {name: Basis(*pair) for name, pair in stored["bases"].items()}
        return Importance(stored["units"], stored["components"], bases)
    importance = measure_importance(teacher, feed, config, layers)
    save_checkpoint(file, {"key": key, **vars(importance)})
    return importance
