"""The one exception whose text is meant for the operator."""


class BatonError(Exception):
    """A failure that is not a bug. Its message gives the cause and the remedy, and is shown with no traceback."""
