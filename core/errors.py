class InputError(ValueError):
    """The recipe, model or data cannot be used. The message names the cause."""


class Fault(RuntimeError):
    """A failure that is not due to the input, such as a damaged store. The message names the cause."""
