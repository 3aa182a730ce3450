"""What the tasks share that write a text from a text or a recording.

In PyTorch a model is led along its teacher's text, so that each token is a row of logits, as for a language model.
A file is judged on the text that it writes by itself.
"""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import InputError
from slimgate.core.config.recipe import Augmentation, DataConfig, Recipe
from slimgate.core.config.settings import flatten
from slimgate.core.data.batch import IDS, Batch, Inputs
from slimgate.core.data.dataset import Split, TrainingData
from slimgate.core.data.sequences import SequenceRules, SourcesAndTexts
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.libraries.rebuilding import SEPARATE_HEAD, rebuild
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.serving.graphs import ENCODER, MAIN, PAST, PRESENT
from slimgate.core.structure.rebuilt.models import EncoderDecoder
from slimgate.core.tasks.choice import Choice
from slimgate.core.tasks.measured import Measure
from slimgate.core.tasks.plugin import Predictor, Runs
from slimgate.core.tasks.sequence_readers import SourceReader, open_source_reader

_ONE_REQUEST = "as each request runs by itself, on ONNX Runtime and a CPU"
# The starts of the recipe's keys that these tasks cannot honour, each with the reason.
_REFUSED = {
    **dict.fromkeys(("workload.runtime", "workload.device", "workload.batch_size", "throughput."), _ONE_REQUEST),
    **dict.fromkeys(("workload.operators", "exporter"), "as slimgate writes its graphs itself"),
    **dict.fromkeys(("profile.pairs", "probes.pairs"), "as the search times each plan on a few whole requests"),
    **dict.fromkeys(("train_teacher.", "finetune.label_loss"), "as it learns only from a trained teacher's own text"),
    **dict.fromkeys(("qat.", "masked.", "sparsity."), "as that option does not know its layers"),
}


class WritesText(Choice):
    keys = (
        *Choice.keys,
        "model.generation",
        "workload.lengths",
        "data.label_column",
        "data.max_rows",
        "data.report_samples",
    )
    writes_text, wrapper = True, staticmethod(rebuild)
    temperature, feature_weight = 1.0, 2.0
    pruning_price, cpu_share = 3.0, 0.35
    # So many samples are scored on what the files write, in the verdict and among the candidates.
    usual_reported: int
    usual_held_out: int

    def check_recipe(self, recipe: Recipe) -> None:
        for key in flatten(recipe.model_dump(exclude_defaults=True)):
            if why := next((why for start, why in _REFUSED.items() if key.startswith(start)), None):
                raise InputError(f"{key} cannot be set for a model that writes text from a source, {why}.")

    def most_scored(self, config: DataConfig) -> int | None:
        return self.usual_reported if config.report_samples == "auto" else config.report_samples

    def build_teacher(self, source: TeacherSource, rules: SequenceRules, seed: int) -> Bundle:
        architecture = source.architecture
        model = architecture.build(seed)
        if source.weights is not None:
            load_weights(model, architecture, [], source)
        # Loading unties a head that has weights of its own, and every later copy of the model must be built so.
        if isinstance(model, EncoderDecoder) and model.head.weight is not model.embedding.weight:
            architecture = architecture.model_copy(update={"args": architecture.args | {SEPARATE_HEAD: True}})
        return Bundle(model.eval(), ModelSpec(architecture=architecture, preprocessing=rules, labels=[]))

    def learns_labels(self, data: TrainingData) -> bool:
        return False

    def relabel(self, split: Split, spec: ModelSpec) -> tuple[Split, ModelSpec]:
        if not split.has_truth:
            raise InputError(f"{split.root} has no texts to compare with, and a bundle has no teacher to agree with.")
        return split, spec

    def reader(
        self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool
    ) -> SourceReader:
        return open_source_reader(split, spec.preprocessing, device, None)

    def teacher_reader(
        self, split: Split, teacher: Bundle, spec: Any, device: torch.device, augment: Augmentation, reread: bool
    ) -> SourceReader:
        return open_source_reader(split, spec.preprocessing, device, teacher)

    @abstractmethod
    def measure_texts(self, texts: list[str], references: list[str]) -> list[Measure]:
        """The task's own metric comes first, and in that one more is better."""

    def unusual_sources(self, usual: list[np.ndarray]) -> list[np.ndarray]:
        """Sources that the data may lack, on which a model must still come to an end. `usual` are the data's own."""
        return []

    def contest(
        self, old: Predictor, new: Predictor, teacher: Predictor | None, batches: Iterable[Batch]
    ) -> tuple[str, float, float]:
        raise NotImplementedError("Files are compared on the texts that they write, in measure/written_texts.py.")

    def replay(self, runs: Runs, inputs: Inputs) -> np.ndarray:
        """The decoder's second call reads the cache of its first."""
        if not isinstance(inputs, SourcesAndTexts):
            return np.concatenate([runs[MAIN](sample.arrays())[self.output] for sample in inputs.each()])
        rows = []
        for source, text in inputs.unpadded():
            cross = runs[ENCODER]({"input_features" if source.is_floating_point() else IDS: source[None].numpy()})
            ids, split = text[None].numpy(), max(1, len(text) - 2)
            outputs = runs[MAIN]({IDS: ids[:, :split]} | cross)
            first, cache = outputs.pop(self.output), {x.replace(PRESENT, PAST): y for x, y in outputs.items()}
            logits = np.concatenate([first, runs[MAIN]({IDS: ids[:, split:]} | cross | cache)[self.output]], 1)[0]
            rows.append(np.pad(logits, [(0, inputs.mask.shape[1] - len(logits)), (0, 0)]))
        return np.stack(rows)
