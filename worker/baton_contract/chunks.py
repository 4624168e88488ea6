"""How a prompt is cut into steps. The scheduler does so, and a plan's prediction follows it."""

from baton_contract.worker_pb2 import MAX_STEP_TOKENS

# How long a step should take when no stream waits for it. A cancellation waits for two.
STEP_ALONE_S = 10.0
# Below this a step is bound by reading the weights, so a smaller chunk would be no quicker.
MIN_CHUNK_TOKENS = 32
# The ring's other slices are idle while the first chunk goes in and the last comes out, so a prompt is cut into this
# many chunks for each lane, of at least this size.
_CHUNKS_FOR_EACH_LANE = 4
_MIN_SPREAD_CHUNK_TOKENS = 64


def chunk_tokens(prompt_tokens: int, affordable_tokens: float, lanes: int) -> int:
    """`affordable_tokens` would go round the ring in the time that a step should take."""
    spread = max(_MIN_SPREAD_CHUNK_TOKENS, prompt_tokens / (_CHUNKS_FOR_EACH_LANE * lanes))
    return int(max(MIN_CHUNK_TOKENS, min(affordable_tokens, MAX_STEP_TOKENS, spread if lanes > 1 else MAX_STEP_TOKENS)))
