"""The memory that the engine adds to either backend's."""

# The confined child holds 28 MiB with both its libraries, and a job may take 52 more.
TEMPLATE_BYTES = 80 << 20

_LLGUIDANCE_BYTES = 8 << 20
_INDEX_BYTES_PER_TOKEN = 450


def grammar_bytes(vocabulary_size: int) -> int:
    return _LLGUIDANCE_BYTES + _INDEX_BYTES_PER_TOKEN * vocabulary_size
