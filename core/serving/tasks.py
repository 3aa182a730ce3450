"""The one list of built-in tasks.

It lies here because a registered version carries only this package, and must find how its task is served.
It names code as `module:attribute`, so that reading it imports nothing.
"""

from typing import NamedTuple


class BuiltIn(NamedTuple):
    plugin: str  # In `core/tasks`, it loads, trains and scores the model.
    reference: str  # In `core/reference`, it compares the teacher with its own library.
    served: str | None  # In this package, it turns raw inputs into answers.


BUILT_IN = {
    "image-classification": BuiltIn(
        plugin="image_classification:ImageClassification",
        reference="images:ImageCheck",
        served="whole_samples:image_classes",
    ),
    "text-classification": BuiltIn(
        plugin="text_classification:TextClassification",
        reference="texts:TextLabelCheck",
        served="whole_samples:text_classes",
    ),
    "text-generation": BuiltIn(
        plugin="text_generation:TextGeneration", reference="generation:GenerationCheck", served="generation:Generator"
    ),
    "text-embedding": BuiltIn(
        plugin="text_embedding:TextEmbedding", reference="texts:TextEmbeddingCheck", served="whole_samples:text_vectors"
    ),
    "reranking": BuiltIn(
        plugin="reranking:Reranking", reference="texts:RerankingCheck", served="whole_samples:passage_scores"
    ),
    "token-classification": BuiltIn(
        plugin="tagging:Tagging", reference="within_texts:TaggingCheck", served="within_texts:Tagger"
    ),
    "question-answering": BuiltIn(
        plugin="answering:Answering", reference="within_texts:AnsweringCheck", served="within_texts:Answerer"
    ),
    "text-multi-label": BuiltIn(
        plugin="multi_label:TextMultiLabel", reference="texts:TextLabelCheck", served="whole_samples:text_labels"
    ),
    "image-multi-label": BuiltIn(
        plugin="multi_label:ImageMultiLabel", reference="images:ImageCheck", served="whole_samples:image_labels"
    ),
    "text-regression": BuiltIn(
        plugin="regression:TextRegression", reference="texts:TextLabelCheck", served="whole_samples:text_numbers"
    ),
    "image-regression": BuiltIn(
        plugin="regression:ImageRegression", reference="images:ImageCheck", served="whole_samples:image_numbers"
    ),
    "image-embedding": BuiltIn(
        plugin="image_embedding:ImageEmbedding", reference="images:ImageCheck", served="whole_samples:image_vectors"
    ),
    "object-detection": BuiltIn(
        plugin="detection:ObjectDetection", reference="photos:PhotoCheck", served="photos:Detector"
    ),
    "semantic-segmentation": BuiltIn(
        plugin="segmentation:SemanticSegmentation", reference="photos:PhotoCheck", served="photos:Segmenter"
    ),
    "speech-recognition": BuiltIn(
        plugin="speech:SpeechRecognition", reference="sequences:SpeechCheck", served="sequences:Transcriber"
    ),
    "text-to-text": BuiltIn(
        plugin="text_to_text:TextToText", reference="sequences:TextToTextCheck", served="sequences:Rewriter"
    ),
    "module": BuiltIn(plugin="any_module:AnyModule", reference="modules:ModuleCheck", served=None),
}
