"""Try the options on the teacher and the data, before any training."""

import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.hashing import hash_file, hash_parts, hash_tensors
from slimgate.core.base.imports import hash_source
from slimgate.core.base.mirror import fresh_path
from slimgate.core.base.record import Record
from slimgate.core.config.recipe import Recipe
from slimgate.core.data.dataset import TrainingData
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries import own_module
from slimgate.core.toolbox.patch_recovery import Patching, stored_ids, tokenizer_ids
from slimgate.core.toolbox.plain import plain_limits, plan_by_ratio
from slimgate.core.toolbox.sparsity import with_scores

OPTIONS_WITH_FILES = ("plain", "sparsity", "masked")


class Digest(Record):
    sha256: str


def check_files(recipe: Recipe) -> None:
    for key, location in recipe.files.items():
        if not fresh_path(location).is_file():
            raise InputError(f"{key} is {location}, which is not a file.")


def names_files(recipe: Recipe, option: str) -> bool:
    """Whether the option names files or code, whose changes the cache must notice."""
    own_code = option == "masked" and recipe.masked.tokenizer is not None
    return own_code or any(key.startswith(f"{option}.") for key in recipe.files)


def check_options(teacher: Bundle, data: TrainingData, recipe: Recipe) -> tuple[Digest, Digest, Digest]:
    """Gives the hashes of the user's files and code, for each of `OPTIONS_WITH_FILES`."""
    parts: dict[str, list[str]] = {option: [] for option in OPTIONS_WITH_FILES}
    for key, location in recipe.files.items():
        parts[key.partition(".")[0]].append(hash_file(fresh_path(location)))
    if recipe.plain.scores:
        plan_by_ratio(teacher, plain_limits(teacher, recipe.resolved_pruning), recipe.plain)
    if recipe.sparsity.scores:
        with_scores(teacher, recipe.sparsity.scores)
    if (masked := recipe.masked).enabled:
        patching, cpu = Patching.of(teacher), torch.device("cpu")
        if masked.block_size >= patching.grid:
            raise InputError(f"masked.block_size must be under {patching.grid}, the patches along an image's side.")
        if masked.token_ids:
            stored_ids(data.train, patching, masked, cpu)
        if masked.tokenizer:
            tokenizer_ids(teacher, patching, masked, cpu)
            tokenizer = own_module.build(masked.tokenizer, {})
            parts["masked"] += [
                hash_source(masked.tokenizer, *tokenizer.modules()),
                hash_tensors(tokenizer.state_dict()),
            ]
    plain, sparsity, of_masked = (Digest(sha256=hash_parts(hashes)) for hashes in parts.values())
    return plain, sparsity, of_masked
