"""The task, the labels and the preprocessing of an ONNX file."""

from dataclasses import replace
from pathlib import Path

from slimgate.core.base.errors import InputError
from slimgate.core.base.plugins import MODULE
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.graphs import reading, roles
from slimgate.core.models.libraries import hugging_face, timm_zoo
from slimgate.core.models.libraries.by_name import bare_name, list_named
from slimgate.core.models.libraries.hub import Listing, fetch, read_json
from slimgate.core.models.libraries.sentence_transformers import is_embedder, named_pooling


def list_exported(path: Path, config: ModelConfig) -> Listing:
    """A graph does not say how its inputs are prepared. The model that it was made of does, or the recipe."""
    if config.args or not config.pretrained:
        raise InputError(f"{path} is built already, so model.args and model.pretrained have no effect on it.")
    graph = reading.read_outline(path).graph
    if config.task == MODULE:
        return Listing("onnx", weights=path, task=MODULE)
    listing = _made_of(path, config, roles.gives_vectors(graph))
    if listing and (listing.task == "text-generation" or listing.headless):
        advice = "For a language model, give its Hub id or its saved folder."
        advice = "If it is an embedder, name its pooling in model.pooling." if listing.headless else advice
        raise InputError(f"{path} is a {listing.name} with no head that slimgate can use. {advice}")
    if not roles.takes_images(graph):
        if listing is None:
            raise InputError(
                f"{path} takes no image, and has no config.json and tokenizer beside it. "
                "Name the Hub id or the folder that has those in model.architecture."
            )
        return replace(listing, weights=path)

    (image,) = roles.true_inputs(graph)
    _, *sizes = roles.sizes_of(image)
    channels, height, width = (sizes[2], *sizes[:2]) if roles.is_channels_last(image) else sizes
    if height != width:
        raise InputError(f"{path} takes images of {height} by {width} pixels, and slimgate prepares only squares.")
    if listing is None and config.mean is None:
        raise InputError(
            f"{path} does not say how it takes images. Name the model that it was made of, as in "
            "--set model.architecture=resnet18.a1_in1k, or set model.mean, model.std and perhaps model.crop_pct."
        )
    listing = listing or Listing("onnx")
    own_size = {"input_size": [channels, height, width]} if height else {}
    args = listing.args | ({"in_chans": channels} if channels else {})
    return replace(listing, args=args, preprocessing=listing.preprocessing | own_size, weights=path)


def _made_of(path: Path, config: ModelConfig, gives_vectors: bool) -> Listing | None:
    """By model.architecture, or else by the configuration that an exporter has left beside the file."""
    repository: str | Path
    if config.architecture:
        name, folder = bare_name(config.architecture), Path(config.architecture).expanduser()
        if not folder.is_dir() and "/" not in name:
            library, listing = list_named(name, pretrained=False)
            if library == "python":
                raise InputError(f"{name} does not say how it takes images. Set model.mean and model.std in its place.")
            return listing
        repository = folder if folder.is_dir() else name
    else:
        repository = path.parent.parent if path.parent.name == "onnx" else path.parent
        beside = read_json(repository / "config.json") if (repository / "config.json").is_file() else {}
        if not {"model_type", "pretrained_cfg"} & beside.keys():
            return None
    saved = read_json(fetch(repository, "config.json"))
    if "model_type" not in saved:
        if "architecture" not in saved:
            raise InputError(f"{repository} has neither timm's configuration nor that of transformers.")
        return timm_zoo.list_saved(saved, None)
    embedding = named_pooling(config)
    if not embedding and gives_vectors and is_embedder(repository):
        embedding = {"pooling": "own", "normalize": False, "prompts": {}}
    if not embedding and (config.task == "text-embedding" or is_embedder(repository)):
        raise InputError(f"{path} gives a state for each token. Name its pooling in model.pooling.")
    return hugging_face.list_saved(repository, saved, config.task, True, embedding)
