"""What detection and segmentation share: a teacher that takes a whole photo, and answers in its pixels."""

import base64
import io
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from slimgate.core.base.errors import InputError, first_line
from slimgate.core.config.recipe import Augmentation, Recipe
from slimgate.core.data.annotations.classes import find_outputs, name_outputs
from slimgate.core.data.batch import IMAGES, Entry, Inputs
from slimgate.core.data.dataset import Sample, Split, TrainingData
from slimgate.core.data.decoding import find_bit_depth, hash_images, open_image
from slimgate.core.data.photo_reader import PhotoReader, scored
from slimgate.core.data.photo_rules import PhotoRules
from slimgate.core.data.sources import Contents
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.libraries import hugging_face
from slimgate.core.models.libraries.hub import Listing
from slimgate.core.models.libraries.photo_processors import read_photo_processor
from slimgate.core.models.source import TeacherSource
from slimgate.core.models.weights import load_weights
from slimgate.core.serving.drawing import draw, summarise
from slimgate.core.serving.placement import on_canvas
from slimgate.core.serving.served import Answer
from slimgate.core.structure.dense.models import DenseHead, DenseModel
from slimgate.core.structure.layers import Wrapper
from slimgate.core.structure.scaling import Scaling, find_multiple
from slimgate.core.tasks.measured import Measured
from slimgate.core.tasks.photo_frames import choose_rules
from slimgate.core.tasks.plugin import TeacherOptions

_LOOKED_AT = 31  # Photos, of which one with the median shape is the typical one.
_HELD_OUT_VALUES = 2**26  # The teacher's outputs on the held-out photos are kept, and have no more values than this,
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 32  # within these numbers of photos.
_PICTURE_SIDE = 360


class OnPhotos(Measured):
    keys: tuple[str, ...] = (
        *("data.max_damaged", "data.workers", "model.mean", "model.std", "model.labels", "model.resize"),
        *("workload.image_size", "augment.min_crop", "augment.flip", "finetune.batchnorm"),
    )
    wrapper, fewest, counted = Wrapper, "ten photos", "photos"
    temperature, cpu_share = 1.0, 0.5
    usual_settings: dict[str, Any]  # Of a teacher that does not say how it takes photos.

    def describe_saved(self, listing: Listing, repository: str | Path, config: dict[str, Any]) -> Listing:
        whole = hugging_face.library().AutoConfig.for_model(**config)
        labels = [whole.id2label[number] for number in sorted(whole.id2label)]
        return replace(
            listing,
            args=listing.args | {"num_labels": len(labels)},
            labels=None if labels[0] == "LABEL_0" else labels,
            preprocessing=read_photo_processor(hugging_face.library(), repository),
        )

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.train_teacher.enabled is True:
            raise InputError("train_teacher.enabled is not for a detector or a segmenter: give a trained one.")
        needs_one_shape = recipe.workload.tensorrt or recipe.workload.cuda_graphs
        if needs_one_shape and recipe.model.resize not in ("letterbox", "stretch"):
            raise InputError(
                "tensorrt and cuda_graphs are built for one shape. Set model.resize to letterbox or stretch."
            )

    def load_teacher(self, source: TeacherSource, options: TeacherOptions) -> tuple[Bundle, bool]:
        """Loads the teacher with no data, for an inspection."""
        noise = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
        return self._teacher(source, options.size, Image.fromarray(noise), {}, bit_depth=16, seed=0), False

    def teacher_for(self, source: TeacherSource, data: TrainingData, options: TeacherOptions) -> tuple[Bundle, bool]:
        root, samples = data.train.root, data.train.samples
        bit_depth = find_bit_depth(root, samples)
        sizes = {x.name: open_image(root, x.name, bit_depth).size for x in samples[:: len(samples) // _LOOKED_AT + 1]}
        by_shape = sorted(sizes, key=lambda name: (sizes[name][0] / sizes[name][1], sizes[name]))
        typical = open_image(root, by_shape[len(by_shape) // 2], bit_depth)
        return self._teacher(source, options.size, typical, data.train.classes, bit_depth, data.seed), False

    def _teacher(
        self,
        source: TeacherSource,
        size: int | None,
        photo: Image.Image,
        classes: dict[int, str],
        bit_depth: int,
        seed: int,
    ) -> Bundle:
        """`photo` is a typical one, and `classes` are those of the data."""
        architecture = source.architecture
        if architecture.is_graph:
            raise InputError(f"For {architecture.task}, give the PyTorch model that {source.origin.id} was made of.")
        model: Any = architecture.build(seed)
        if source.weights:
            load_weights(model, architecture, [], source)
        model = (model.model if architecture.library == "transformers" else model).float()

        settings = self.own_settings(model) | source.preprocessing | {"bit_depth": bit_depth}
        try:
            rules, multiple = choose_rules(source, settings, self.usual_settings, size, photo.size, self._prober(model))
            images = torch.from_numpy(on_canvas(photo, rules.place(photo.size), dict(rules)))[None]
            with torch.no_grad():
                count = architecture.args.get("num_labels") or len(source.labels or classes) or None
                head = self.find_head(model, images, count)  # type: ignore[arg-type]
                scaling = Scaling(side=rules.image_size, multiple=multiple) if multiple else None
                output = (dense := DenseModel(model, head, scaling).eval())(images)
        except InputError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            raise InputError(
                f"{source.origin.id} does not run on a photo: {first_line(error)[:200]}. "
                "If it takes only one size, set workload.image_size and model.resize."
            ) from error

        described = {"dense": head.model_copy(update={"values": output.numel()}), "scaling": scaling}
        architecture = architecture.model_copy(update=described).made_plain(dense, rules.shape, seed)
        count = self.count_classes(output)
        if source.origin.labels and len(source.origin.labels) != count:
            raise InputError(f"model.labels has {len(source.origin.labels)} names, and the model has {count} classes.")
        labels = source.labels if source.labels and len(source.labels) == count else name_outputs(count, classes)
        rules = self.completed(rules, head, output, source)
        return Bundle(dense.eval(), ModelSpec(architecture=architecture, preprocessing=rules, labels=labels))

    def _prober(self, model: nn.Module) -> Any:
        return lambda channels, side: find_multiple(lambda images: self.run_bare(model, images), channels, side)

    def run_bare(self, model: nn.Module, images: torch.Tensor) -> object:
        return model(images)

    def own_settings(self, model: nn.Module) -> dict[str, Any]:
        """What the module itself says about its preprocessing."""
        return {}

    @abstractmethod
    def find_head(self, model: nn.Module, images: torch.Tensor, classes: int | None) -> DenseHead: ...

    @abstractmethod
    def count_classes(self, output: torch.Tensor) -> int: ...

    def completed(self, rules: PhotoRules, head: DenseHead, output: torch.Tensor, source: TeacherSource) -> PhotoRules:
        """Adds to the rules what only the model's outputs show."""
        return rules

    @abstractmethod
    def used_classes(self, split: Split) -> Collection[str]: ...

    @abstractmethod
    def answer(self, predictions: torch.Tensor, entry: Entry) -> Answer:
        """What a server would say of this one photo."""

    @property
    def rules(self) -> PhotoRules:
        assert isinstance(self.spec.preprocessing, PhotoRules)
        return self.spec.preprocessing

    def most_held_out(self) -> int:
        assert self.spec.architecture.dense is not None
        return max(_FEWEST_HELD_OUT, min(_MOST_HELD_OUT, _HELD_OUT_VALUES // self.spec.architecture.dense.values))

    def hash_samples(self, root: str, samples: list[Sample], max_damaged: float) -> Contents:
        return hash_images(root, samples, max_damaged)

    def reader(self, split: Split, spec: Any, device: torch.device, augment: Augmentation, reread: bool) -> PhotoReader:
        outputs = find_outputs(split, self.used_classes(split), spec.labels, spec.preprocessing.first_value)
        return PhotoReader(split, device, spec.preprocessing, augment, outputs)

    def axes(self, inputs: Inputs) -> dict[str, dict[int, str]]:
        sides = {2: "height", 3: "width"} if self.rules.size_varies else {}
        return {IMAGES: {0: "batch"} | sides, self.output: {0: "batch"}}

    def in_words(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        assert entry is not None
        return summarise(self.answer(predictions, entry))

    def as_picture(self, predictions: torch.Tensor, entry: Entry | None) -> str:
        assert entry is not None
        picture, file = (
            draw(scored(entry).reader.photo(entry.sample), self.answer(predictions, entry), _PICTURE_SIDE),
            io.BytesIO(),
        )
        picture.save(file, "JPEG", quality=80)
        return base64.b64encode(file.getvalue()).decode()
