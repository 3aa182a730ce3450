"""How a model of transformers generates its text, as the records that a server follows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from slimgate.core.base.errors import InputError
from slimgate.core.data.sequences import Generation, WhisperPrompt
from slimgate.core.models.libraries.hub import fetch, read_json

# This holds for a model that names no length. The library would stop after 20 tokens, in the middle of most sentences.
USUAL_NEW_TOKENS = 256
_TAKEN_AS_THEY_ARE = (
    *("decoder_start_token_id", "num_beams", "length_penalty", "early_stopping", "repetition_penalty"),
    *("no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens"),
    "renormalize_logits",
)
_CONVERTED = ("max_length", "max_new_tokens", "min_length", "min_new_tokens", "suppress_tokens", "bad_words_ids")
# Each with the value at which it does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("do_sample", "return_timestamps", "condition_on_prev_tokens"), False),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "force_words_ids", "stop_strings"), None),
    **dict.fromkeys(("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"), None),
}
_SETTINGS = (*_TAKEN_AS_THEY_ARE, *_CONVERTED, "eos_token_id", *_UNSUPPORTED)


def read_saved_settings(repository: str | Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Older checkpoints keep them in the model's own configuration."""
    try:
        return read_json(fetch(repository, "generation_config.json"))
    except InputError:
        if isinstance(repository, Path) and (repository / "generation_config.json").exists():
            raise
        return {key: value for key, value in config.items() if key in _SETTINGS}


def overridden(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A length that is given replaces the saved one, whichever way each is counted."""
    replaced = {f"{end}_new_tokens" for end in ("min", "max") if f"{end}_length" in changes}
    merged = {key: value for key, value in saved.items() if key not in replaced} | dict(changes)
    return {key: value for key, value in merged.items() if value is not None}


def check_keys(given: Mapping[str, Any], own: tuple[str, ...]) -> None:
    """Refuses an unknown key in the recipe's `model.generation`.

    `own` are the keys that only this kind of model has.
    """
    if unknown := [key for key in given if key not in (*_SETTINGS, *own)]:
        known = ", ".join((*own, *_TAKEN_AS_THEY_ARE, *_CONVERTED))
        raise InputError(f"model.generation.{unknown[0]} is unknown. This model takes {known}.")


def make_generation(settings: Mapping[str, Any], config: Mapping[str, Any], positions: int | None) -> Generation:
    for key, neutral in _UNSUPPORTED.items():
        if settings.get(key, neutral) != neutral:
            raise InputError(
                f"The model generates with {key}={settings[key]}, which slimgate's server does not follow. "
                f"To do without it, set model.generation.{key}=null."
            )
    try:
        return _converted(settings, config, positions)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"model.generation.{first['loc'][0]}: {first['msg'].lower()}.") from error
    except TypeError as error:
        raise InputError(f"model.generation holds a value of the wrong type: {error}.") from error


def _converted(settings: Mapping[str, Any], config: Mapping[str, Any], positions: int | None) -> Generation:
    ends = np.ravel(settings.get("eos_token_id", config.get("eos_token_id"))).tolist()
    bad_words = [word for word in settings.get("bad_words_ids", ()) if word not in ([end] for end in ends)]
    if any(len(word) > 1 for word in bad_words):
        raise InputError("bad_words_ids has words of several tokens, which slimgate's server does not follow.")
    # A length counts the token with which the decoder starts. Whisper's counts none of its opening.
    opening = 0 if config.get("model_type") == "whisper" else 1
    most = settings["max_length"] - opening if "max_length" in settings else USUAL_NEW_TOKENS
    plain: dict[str, Any] = {"decoder_start_token_id": config.get("decoder_start_token_id")}
    plain |= {key: settings[key] for key in _TAKEN_AS_THEY_ARE if key in settings}
    return Generation(
        **plain,
        eos_token_ids=ends,
        max_new_tokens=settings.get("max_new_tokens", most),
        min_new_tokens=settings.get("min_new_tokens", max(0, settings.get("min_length", 0) - 1)),
        positions=positions,
        suppress_tokens=[*settings.get("suppress_tokens", ()), *(word[0] for word in bad_words)],
    )


def make_whisper_prompt(settings: Mapping[str, Any], config: Mapping[str, Any]) -> WhisperPrompt:
    if "no_timestamps_token_id" not in settings:
        raise InputError(
            "This Whisper's generation_config.json names none of its special tokens. "
            "Copy that file from the model that it was tuned from."
        )
    languages = {token.strip("<|>"): number for token, number in settings.get("lang_to_id", {}).items()}
    tasks, language, task = settings.get("task_to_id", {}), settings.get("language"), settings.get("task")
    if not languages and (language or task):
        raise InputError("This Whisper knows only English, so it takes neither a language nor a task.")

    if language or task:
        if (task := task or "transcribe") not in tasks:
            raise InputError(f"model.generation.task must be {' or '.join(tasks)}, and is {task}.")
        language, task_token = language and _language_code(str(language), languages), tasks[task]
    else:  # Older checkpoints force these tokens instead.
        forced = [token for _, token in settings.get("forced_decoder_ids") or config.get("forced_decoder_ids") or ()]
        language = next((code for code, token in languages.items() if token in forced), None)
        task_token = next((token for token in tasks.values() if token in forced), None)
    return WhisperPrompt(
        languages=languages,
        language=language,
        task_token=task_token,
        transcribe_token=tasks.get("transcribe"),
        translates=task_token == tasks.get("translate", -1),
        no_timestamps_token=settings["no_timestamps_token_id"],
        max_initial_timestamp_index=settings.get("max_initial_timestamp_index"),
    )


def _language_code(language: str, known: Mapping[str, int]) -> str:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
    if code not in known:
        raise InputError(f"model.generation.language is {language}, and the model knows {', '.join(known)}.")
    return code
