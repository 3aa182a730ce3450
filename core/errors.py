class InputError(ValueError):
    """The recipe, model or data cannot be used. The message names the cause."""


class Fault(RuntimeError):
    """Something around the run failed, such as a store or a server. The message says what to do."""
