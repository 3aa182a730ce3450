"""Translation, summaries and all else that an encoder-decoder writes from a text."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import InputError, needs_extra
from slimgate.core.base.progress import log
from slimgate.core.data.columns import Columns
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.sequences import SequenceRules, SourcesAndTexts
from slimgate.core.data.text_pairs import PairColumns, list_pair_splits
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.libraries import generation_settings as settings
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.sequence_processors import text_fields
from slimgate.core.models.source import TeacherSource
from slimgate.core.serving.sequence_models import TextToText as TextModel
from slimgate.core.tasks.measured import Measure
from slimgate.core.tasks.plugin import TeacherOptions
from slimgate.core.tasks.sequence_readers import open_source_reader
from slimgate.core.tasks.writing import WritesText

_TYPES = ("t5", "mt5", "bart", "marian")
_TRIED_TEXTS = 16  # Each prefix is tried on so many.
_CLEAR_LEAD = 3.0  # This is in points of chrF.
_CHINESE = re.compile("[\u4e00-\u9fff]")


class TextToText(WritesText):
    keys = (*WritesText.keys, "data.text_column", "model.max_length")
    auto_class, columns, fewest = "AutoModelForSeq2SeqLM", PairColumns, "three texts that differ"
    usual_reported, usual_held_out = 1000, 160
    cpu_share = 0.2
    untrained_divergence = 0.015  # The shortlist alone diverges about so far, and moves BLEU by under 0.1.

    def recognises(self, model_type: str, saved_as: str) -> bool:
        return model_type in _TYPES and saved_as.endswith(("ForConditionalGeneration", "MTModel", "WithLMHeadModel"))

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        if listing.name not in _TYPES:
            raise InputError(f"{repository} is a {listing.name}. For text-to-text, slimgate knows {', '.join(_TYPES)}.")
        rules = text_fields(repository, hugging_face.configuration(listing.name, listing.args).to_dict())
        return replace(
            listing, preprocessing={"rules": rules, "saved": settings.read_saved_settings(repository, config)}
        )

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        return self.build_teacher(source, _rules(source, str(_given(source).get("prefix") or "")), options.seed), False

    def teacher_for(self, source: TeacherSource, data: TrainingData, options: TeacherOptions) -> tuple[Bundle, bool]:
        teacher, _ = self.load_teacher(source, options)
        if "prefix" in _given(source) or not saved_jobs(source):
            return teacher, False
        return _with_rules(teacher, _rules(source, self._find_prefix(source, teacher, data.train))), False

    def _find_prefix(self, source: TeacherSource, teacher: Bundle, split: Split) -> str:
        """T5 has several jobs, and a prefix tells it which to do. The references show which the data is of."""
        prefixes, samples = list(saved_jobs(source)), split.samples[:: max(1, len(split.samples) // _TRIED_TEXTS)]
        written = {next((x for x in prefixes if sample.texts[0].startswith(x)), "") for sample in samples}
        if written != {""}:  # The texts bring their own, and only one that all have is that of the whole data.
            return written.pop() if len(written) == 1 else ""
        if not split.has_truth:
            choices = ", ".join(map(repr, prefixes))
            raise InputError(
                f"The model has several jobs, and the data has no references to show which is meant. "
                f"Set model.generation.prefix to one of {choices}, or to '' for none."
            )
        tried = split.model_copy(update={"samples": samples, "digest": f"{split.digest} for a prefix"})
        scores = {x: self._try_prefix(_with_rules(teacher, _rules(source, x)), tried) for x in ("", *prefixes)}
        best = max(prefixes, key=scores.__getitem__)
        # A tuned model still lists the jobs of the one that it was made from, so a prefix must earn its place.
        best = best if scores[best] > scores[""] + _CLEAR_LEAD else ""
        figures = ", ".join(f"{score:.0f} with {prefix!r}" for prefix, score in scores.items())
        log.info("The teacher's chrF is %s. So the prefix is %r; model.generation.prefix names another.", figures, best)
        return best

    def _try_prefix(self, teacher: Bundle, split: Split) -> float:
        rules: Any = teacher.spec.preprocessing
        inputs = (
            open_source_reader(split, rules, torch.device("cpu"), teacher).collate(range(len(split.samples))).inputs
        )
        assert isinstance(inputs, SourcesAndTexts)
        speller = TextModel(rules.model_dump(), rules.files, {})
        texts = [speller.spell(tokens.tolist()) for _, tokens in inputs.unpadded()]
        return self.measure_texts(texts, [sample.truth[0] for sample in split.samples])[1].points()

    def list_splits(self, path: Path, columns: Columns) -> list[list[Sample]]:
        return list_pair_splits(path, columns)

    def measure_texts(self, texts: list[str], references: list[str]) -> list[Measure]:
        with needs_extra("transformers"):
            from sacrebleu.metrics import BLEU, CHRF

        # Chinese has no spaces, and its usual BLEU counts characters.
        is_chinese = 2 * sum(map(bool, map(_CHINESE.search, references))) > len(references)
        bleu = BLEU(tokenize="zh" if is_chinese else None, effective_order=True)
        each = [bleu.sentence_score(text, [reference]) for text, reference in zip(texts, references, strict=True)]
        counts = np.array([[x.sys_len, x.ref_len, *x.counts, *x.totals] for x in each])

        def corpus_bleu(items: np.ndarray) -> float:
            written, wanted, *grams = items.sum(0).tolist()
            return BLEU.compute_bleu(grams[:4], grams[4:], written, wanted, "exp", effective_order=True).score

        def corpus_chrf(numbers: np.ndarray) -> float:
            return CHRF().corpus_score([texts[x] for x in numbers], [[references[x] for x in numbers]]).score

        return [Measure("BLEU", counts, corpus_bleu, 1), Measure("chrF", np.arange(len(texts)), corpus_chrf, 1)]


def _given(source: TeacherSource) -> dict[str, Any]:
    given: Any = source.preprocessing.get("generation", {})
    return given


def saved_jobs(source: TeacherSource) -> dict[str, dict[str, Any]]:
    """By its prefix, the settings of each job that the model's configuration lists."""
    jobs: Any = source.architecture.args.get("task_specific_params") or {}
    return {job["prefix"]: job for job in jobs.values() if job.get("prefix")}


def changed_settings(source: TeacherSource, prefix: str) -> dict[str, Any]:
    """Gives the generation settings that differ from what the model has saved for all jobs."""
    changes = saved_jobs(source).get(prefix, {}) | _given(source)
    return {key: value for key, value in changes.items() if key != "prefix"}


def _rules(source: TeacherSource, prefix: str) -> SequenceRules:
    listed: dict[str, Any] = source.preprocessing
    config: dict[str, Any] = source.architecture.args
    settings.check_keys(_given(source), ("prefix",))
    chosen, positions = (
        settings.overridden(listed["saved"], changed_settings(source, prefix)),
        config.get("max_position_embeddings"),
    )
    limit = listed.get("max_length", listed["rules"]["max_length"])
    if positions and limit > positions:
        raise InputError(f"model.max_length is {limit}, and the model takes {positions} tokens.")
    generation = settings.make_generation(chosen, config, positions)
    return SequenceRules(**listed["rules"] | {"max_length": limit, "prefix": prefix, "generation": generation})


def _with_rules(teacher: Bundle, rules: SequenceRules) -> Bundle:
    return Bundle(teacher.model, teacher.spec.model_copy(update={"preprocessing": rules}))
