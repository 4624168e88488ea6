"""The one exception whose text is meant for the operator."""


class BatonError(Exception):
    """A failure that is not a bug. Its message gives the cause and the remedy, and is shown with no traceback."""


COMPUTE_ONLY = "This is a compute node. It only runs slices, and has no API key and no commands. Use a member."
