"""The API keys of a cluster: the ledger of them, a member's copy, and how the members agree."""
