"""A task from another package: the model's outputs are an embedding, and the student must keep its direction."""

import torch
from torch.nn import functional

from slimgate.core.data.decoding import hash_images
from slimgate.core.data.image_files import list_image_splits
from slimgate.core.data.images import ImageReader
from slimgate.core.models.bundle import Bundle, ModelSpec
from slimgate.core.models.scores import Evaluation, Quality
from slimgate.core.tasks.image_classification import ImageClassification
from slimgate.core.tasks.plugin import TaskPlugin


class ToyEmbedding(TaskPlugin):
    keys, output = ("workload.image_size",), "embeddings"

    def list_splits(self, path, columns):
        return [[sample._replace(label=None) for sample in split] for split in list_image_splits(path, columns)]

    def hash_samples(self, root, samples, max_damaged):
        return hash_images(root, samples, max_damaged)

    def reader(self, split, spec, device, augment, reread):
        return ImageReader(split, [], device, spec.preprocessing, augment, reread)

    def load_teacher(self, source, options):
        model, architecture, preprocessing = ImageClassification().build(source, options.size, options.seed)
        return Bundle(model, ModelSpec(architecture=architecture, preprocessing=preprocessing, labels=[])), False

    def divergence(self, student, teacher, temperature):
        return (student - teacher).square().sum(1).mean() / 2

    def direction(self, predictions, temperature, generator):
        return torch.randn(predictions.shape, generator=generator)

    def label_loss(self, predictions, targets, smoothing=0.0):
        return functional.mse_loss(predictions, targets)

    def score(self, batches, labels):
        student, teacher = (
            torch.cat(predictions) for predictions in zip(*(batch[:2] for batch in batches), strict=True)
        )
        cosine, distance = (
            float(functional.cosine_similarity(student, teacher).mean()),
            float(self.divergence(student, teacher, 1)),
        )
        return Evaluation(
            samples=len(student), teacher=Quality(), student=Quality(), agreement=cosine, kl=distance, expected_drop=0
        )

    def contest(self, old, new, teacher, batches):
        inputs = [batch.inputs for batch in batches]
        before, after = (self.score([(model(x), teacher(x)) for x in inputs], []).agreement for model in (old, new))
        return "cosine", 100 * (after - before), 0.0
