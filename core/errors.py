class InputError(ValueError):
    """The recipe, model or data cannot be used. The message names the cause."""
