"""The model store, and the ways into it."""
