"""Answer images, recordings or texts with a stored model, as its server would."""

import argparse
import json
from pathlib import Path
from typing import Any

from slimgate.core.base.errors import InputError
from slimgate.pipelines.cli.options import add_bundle_options, bundle_folder, split_assignment
from slimgate.pipelines.cli.terminal import print_table

_SHOWN = 5
_VARYING = {"query": "passage"}  # One query has many passages.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_options(parser)
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="*",
        help="the file of an image or a recording, a text, a passage, a question or a prompt",
    )
    meaning = (
        "another field, for all inputs: query=…, context=…, text_pair=…, role=query, max_new_tokens=20, threshold=0.3"
    )
    parser.add_argument("--with", dest="fields", metavar="FIELD=VALUE", action="append", default=[], help=meaning)
    parser.add_argument(
        "--draw", metavar="FOLDER", type=Path, help="save each photo there with its objects or its mask"
    )


def execute(arguments: argparse.Namespace) -> None:
    shared = {name: _value(name, text) for name, text in (split_assignment("--with", x) for x in arguments.fields)}
    with bundle_folder(arguments) as folder:
        from slimgate.core.run.prediction import open_for_requests
        from slimgate.core.serving.requests import BadRequest

        served = open_for_requests(folder)
    field = _VARYING.get(served.fields[0], served.fields[0])
    values = [_read(Path(x).expanduser()) if field in ("image", "audio") else x for x in arguments.inputs]
    if arguments.draw and "resize" not in served.rules:
        raise InputError("--draw is for a detector or a segmenter.")
    try:
        answers = served.predict([shared | {field: value} for value in values] or [shared])
    except BadRequest as error:
        raise InputError(str(error)) from error
    if arguments.draw:
        _draw(arguments.draw.expanduser(), arguments.inputs, values, answers, served.rules["bit_depth"])
    if arguments.json:
        print(json.dumps(answers, indent=2, ensure_ascii=False))
    elif field == "audio" and len(answers) == 1:  # So that the text can be piped.
        print(_in_words(answers[0]))
    else:
        words = [_in_words(x) + (" (the text was cut)" if x.get("truncated") else "") for x in answers]
        print_table((field, "answer"), list(zip(arguments.inputs or [""], words, strict=True)))


def _draw(folder: Path, names: list[str], files: list[Any], answers: list[dict[str, Any]], bit_depth: int) -> None:
    """The endings keep the pictures from replacing the photos, or each other."""
    from slimgate.core.serving.drawing import draw
    from slimgate.core.serving.pixels import decode

    stems = [Path(name).stem for name in names]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, (stem, content, answer) in enumerate(zip(stems, files, answers, strict=True), start=1):
            name = stem if stems.count(stem) == 1 else f"{stem}.{number}"
            draw(decode(content, bit_depth), answer).save(folder / f"{name}.drawn.png")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error


def _value(name: str, text: str) -> Any:
    from slimgate.core.serving.bodies import IN_JSON

    try:
        return json.loads(text) if name in IN_JSON else text
    except ValueError as error:
        raise InputError(f"--with {name} takes JSON: {error}") from error


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _in_words(answer: dict[str, Any]) -> str:
    match answer:
        case {"probabilities": chances}:
            likeliest = sorted(chances, key=chances.get, reverse=True)[: max(_SHOWN, len(answer.get("labels", ())))]
            return ", ".join(f"{name} {chances[name]:.1%}" for name in likeliest)
        case {"values": values}:
            return ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        case {"embedding": vector}:
            return f"{', '.join(f'{x:.3f}' for x in vector[:_SHOWN])} … ({len(vector)} numbers)"
        case {"entities": entities, "words": words, "tags": tags}:
            tagged = " ".join(f"{word}/{tag}" for word, tag in zip(words, tags, strict=True))
            return ", ".join(f"{x['text']} ({x['label']})" for x in entities) or tagged
        case {"objects": objects}:
            boxes = (", ".join(f"{corner:.0f}" for corner in found["box"]) for found in objects)
            lines = (f"{x['label']} {x['score']:.1%} at {box}" for x, box in zip(objects, boxes, strict=True))
            return "\n".join(lines) or "(no object)"
        case {"classes": classes}:
            return ", ".join(f"{found['label']} {found['share']:.1%}" for found in classes)
        case {"segments": segments}:
            return "\n".join(f"[{x['start']:.2f} to {x['end']:.2f} s] {x['text'].strip()}" for x in segments)
        case {"answer": ""}:
            return "(no answer)"
        case {"answer": text} | {"text": text}:
            return text
    return f"{answer['score']:.4g}"
