"""Keep passwords and keys out of all that is stored or shown.

1. A recipe holds no secret, but only the name of an environment variable that has it: `${env:NAME}`. `conceal` moves
   a secret that was written out into such a variable. So whatever stores a recipe, or a part of one, is safe.
2. `reveal` puts the values back, just before the user's own code is called.
3. That code and the libraries may repeat a secret in a message, so messages and errors go through `redact`.
"""

import itertools
import json
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from slimgate.core.base.errors import Fault, InputError, Withheld

OWN_VARIABLES = "SLIMGATE_SECRET_"  # How the names of the variables that `conceal` sets begin.
_HIDDEN = "***"

# Users write ${NAME}. ZenML would replace that form by its value before it stores a run, so recipes keep ${env:NAME}.
# $${NAME} is no reference but the text ${NAME}, and is kept as ${text:NAME}.
_REFERENCE = re.compile(r"(?P<escape>\$)?\$\{(?:(?P<kind>env|json|text):)?(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")

# These match the end of a name in snake case, so `password_file` and `max_tokens` are no secrets.
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credential|(^|_)(pass|pwd|pw|pin)"
    r"|(^|_)(auth|authorization|bearer|cookie|creds|jwt|webhook|webhook_url)"
    r"|(api|access|account|app|auth|client|encryption|licen[cs]e|private|secret|subscription)_?key"
    r"|(api|access|auth|bearer|hf|hub|lab|refresh|session)_?token)s?$|^token$"
)
# Such a name counts something, as `two_pass` does.
_COUNTING_NAME = re.compile(r"^(n|num|max|min|one|two|multi|single|low|high|band)_")
_VERSION = re.compile(r"_?v?\d+$")
# Another `key` is as often a column, and another `token` one of a tokenizer, so there the value decides.
_SECRET_VALUES = {
    re.compile(r"(^|_)key$"): re.compile(r"(?=.*\d)(?=.*[A-Za-z\d]{12})[\w+=-]{16,}"),
    re.compile(r"token$"): re.compile(r"[^\s<\[]\S{7,}"),
}
_LEAST_SECRET_NUMBER = 1000

# A text in one of these forms is concealed whole, since it is not certain where its secret ends.
_HOLDS_SECRET = re.compile(
    r"(?i)(password|passwd|pwd|secret|api[_-]?key|authorization|token(?=['\"]))['\"]?(\s*:|\s+=|=[\s'\"])\s*\S"
    r"|:\S+@(tcp|unix)\(|://[^\s/:]*:[^\s@/]*['\"]\S*@"
)

# Secrets within a longer text. Each pattern has the secret as its group.
_WITHIN_TEXT = (
    # A URL's password. The user before it may be a reference, and a port before a path is none.
    re.compile(r"://(?:\$\{\w+:\w+\}|[^\s/:$])*:(?!\d+/)([^\s'\"]+)@"),
    re.compile(r"https?://([^\s/:@]+)@"),  # A token in the place of the user.
    re.compile(  # A part of a query, or of a connection string.
        r"(?i)(?:^|[?&;\s])[\w-]*(?:password|passwd|pwd|secret|signature|credential|(?:api|access|account)[_-]?key)="
        r"([^\s&;'\"]+)"
    ),
    re.compile(r"(?i)[?&](?:[\w-]*token|sig|key|auth)=([^\s&;'\"]+)"),
    re.compile(r"\bBearer ([\w.~+/=-]{8,})"),
    # The keys of Hugging Face, GitHub, GitLab, OpenAI and its like, Slack and AWS.
    re.compile(r"(?<![\w/-])((?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}|(?:glpat|sk|xox[abp])-[\w-]{20,}|AKIA[A-Z0-9]{16})"),
)
_SHORTEST_SECRET, _SHORTEST_WITHIN_WORDS = 3, 8  # Both count characters. Shorter values occur in any text by chance.

_revealed: set[str] = set()  # The variables that the user's code has been given.


def conceal(value: Any, name: str) -> Any:
    """A copy of the setting `name`, in which each secret is replaced by a reference. Earlier references stay."""
    return _conceal(value, name, within_secret=False)


def _conceal(value: Any, name: str, within_secret: bool) -> Any:
    if isinstance(value, dict):
        within_secret = within_secret or _names_secret(name)
        return {key: _conceal(inner, str(key), within_secret) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_conceal(inner, name, within_secret) for inner in value]
    if type(value) is int and value >= _LEAST_SECRET_NUMBER and _is_secret(name, str(value)):
        return f"${{json:{_keep(str(value), name)}}}"  # YAML reads a password of digits as a number.
    if not isinstance(value, str) or not value:
        return value

    value = _REFERENCE.sub(lambda found: f"${{{_kind_of(found)}:{found['name']}}}", value)
    if (within_secret or _is_secret(name, value) or _HOLDS_SECRET.search(value)) and not referenced_variables(value):
        return f"${{env:{_keep(expand(value), name)}}}"
    return _replace_within(value, lambda secret: f"${{env:{_keep(secret, name)}}}")


def _kind_of(reference: re.Match[str]) -> str:
    return "text" if reference["escape"] else reference["kind"] or "env"


def _keep(secret: str, name: str) -> str:
    """Gives the variable that now holds the secret. Its name says nothing of the value, as even a hash would."""
    stem = OWN_VARIABLES + _snake_case(name).upper()
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(variable for variable in candidates if os.environ.setdefault(variable, secret) == secret)


def reveal(value: Any) -> Any:
    """A copy with the values of the variables that it refers to. Give it to the user's code, and store it nowhere."""
    _revealed.update(referenced_variables(value))
    return expand(value)


def expand(value: Any) -> Any:
    """Fills in the environment's variables as `reveal` does, in settings that are no secrets."""
    if isinstance(value, dict):
        return {key: expand(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [expand(inner) for inner in value]
    if not isinstance(value, str):
        return value
    if (whole := _REFERENCE.fullmatch(value)) and _kind_of(whole) == "json":
        try:
            return json.loads(_look_up(whole["name"]))
        except json.JSONDecodeError:
            raise InputError(f"The environment variable {whole['name']} does not hold JSON.") from None
    return _REFERENCE.sub(lambda x: f"${{{x['name']}}}" if _kind_of(x) == "text" else _look_up(x["name"]), value)


def referenced_variables(value: Any) -> list[str]:
    return sorted({found["name"] for found in _REFERENCE.finditer(str(value)) if _kind_of(found) != "text"})


def _look_up(variable: str) -> str:
    if variable not in os.environ:
        raise InputError(
            f"A setting refers to the environment variable {variable}, which is not set. For plain text, write $${{."
        )
    return os.environ[variable]


def redact(text: str) -> str:
    """Without the secrets that this process knows of, and without anything that has the form of one."""
    stand_ins = {secret: stand_in for secret, stand_in in _known_secrets().items() if secret in text}
    if stand_ins:
        longest_first = sorted(stand_ins, key=len, reverse=True)
        text = re.sub("|".join(map(_pattern_of, longest_first)), lambda found: stand_ins[found[0]], text)
    return _replace_within(text, lambda _: _HIDDEN)


def without_credentials(address: str) -> str:
    """An address that names the same server, and may be stored and shown."""
    return _replace_within(re.sub(r"://(?:[^/]*|[^/:]*:(?!\d+/).*)@", "://", address), lambda _: _HIDDEN)


@contextmanager
def redacting_errors() -> Iterator[None]:
    """An error whose message or causes hold a secret is replaced by one that does not. Any other passes as it is."""
    try:
        yield
    except Exception as error:
        told = "".join(traceback.format_exception(error))
        if redact(told) == told:
            raise
        # Callers tell these kinds apart. Those of libraries cannot be built again from a message.
        kind = next(
            (kind for kind in (InputError, Withheld, Fault, FloatingPointError) if isinstance(error, kind)), None
        )
        clean = kind(redact(str(error))) if kind else Fault(redact(f"{type(error).__name__}: {error}"))
        clean.add_note(redact(told))
        raise clean from None


def _known_secrets() -> dict[str, str]:
    """Each with what is shown in its place."""
    stand_ins: dict[str, str] = {}
    for variable, value in list(os.environ.items()):
        is_ours = variable.startswith(OWN_VARIABLES)
        if is_ours or (variable != "PWD" and _is_secret(variable, value) and value.lower() not in ("true", "false")):
            stand_ins |= dict.fromkeys(_spellings(value), _HIDDEN)
        elif variable in _revealed:
            # It may be a plain path, and then the reader of a message needs to know which.
            stand_ins |= dict.fromkeys(_spellings(value), f"${{env:{variable}}}")
        if is_ours or variable in _revealed or "://" in value:
            for found in (found for pattern in _WITHIN_TEXT for found in pattern.finditer(value)):
                stand_ins |= dict.fromkeys(_spellings(found[1]), _HIDDEN)
    return stand_ins


def _spellings(secret: str) -> set[str]:
    """Those that a message may have: plain, as in a URL, and as Python and JSON quote it."""
    raw = os.fsencode(secret)
    in_urls = {unquote(secret), quote(raw, safe=""), quote_plus(raw)}
    spellings = {secret, secret.strip(), *in_urls, repr(secret)[1:-1], json.dumps(secret)[1:-1]}
    return {spelling for spelling in spellings if len(spelling) >= _SHORTEST_SECRET}


def _pattern_of(secret: str) -> str:
    if len(secret) >= _SHORTEST_WITHIN_WORDS:
        return re.escape(secret)
    return rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"


def _replace_within(text: str, replacement: Callable[[str], str]) -> str:
    def replace(found: re.Match[str]) -> str:
        if any(x.start() < found.end(1) and found.start(1) < x.end() for x in _REFERENCE.finditer(text)):
            return found[0]  # It is a reference already.
        return text[found.start() : found.start(1)] + replacement(found[1]) + text[found.end(1) : found.end()]

    for pattern in _WITHIN_TEXT:
        text = pattern.sub(replace, text)
    return text


def _is_secret(name: str, value: str) -> bool:
    plain_name = _VERSION.sub("", _snake_case(name))
    return _names_secret(name) or any(x.search(plain_name) and y.fullmatch(value) for x, y in _SECRET_VALUES.items())


def _names_secret(name: str) -> bool:
    name = _VERSION.sub("", _snake_case(name))
    return bool(_SECRET_NAME.search(name)) and not _COUNTING_NAME.search(name)


def _snake_case(name: str) -> str:
    """Converts names such as `apiKey` and `X-API-Key`."""
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
