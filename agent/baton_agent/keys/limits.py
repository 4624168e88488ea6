"""The limits on keys. Those on requests in flight hold on each member, so that no request waits for a count."""

MAX_KEYS = 1_000
DEFAULT_IN_FLIGHT = 128
MAX_IN_FLIGHT = 10_000
CLUSTER_KEY_IN_FLIGHT = 512
