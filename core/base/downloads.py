"""Whether a download failed for what was asked, or for something that another try may not meet."""

from urllib.error import HTTPError

from slimgate.core.base.errors import Fault, InputError, causes, first_line

_TRY_LATER = (408, 429)


def download_failure(what: str, error: BaseException, mistakes: tuple[type[Exception], ...] = ()) -> Exception:
    """Bad input if the server refused the request, or for one of the library's `mistakes`. A cluster retries the rest.

    Refusals are the ones to list: each library has many errors of its own for a transfer that breaks.
    """
    for cause in causes(error):
        status = _status(cause)
        if status and (status >= 500 or status in _TRY_LATER):
            return Fault(f"{what}: the server answers {status}. Try again later.")
        if status and status >= 300:
            return InputError(f"{what}: {first_line(cause)}")
        if isinstance(cause, mistakes):
            return InputError(f"{what}: {' '.join(str(cause).splitlines())}")
    return Fault(f"{what}: {first_line(error.__cause__ or error)}")


def _status(error: BaseException) -> int | None:
    if isinstance(error, HTTPError):
        return error.code
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's.
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)
