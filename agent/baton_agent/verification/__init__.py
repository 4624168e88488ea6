"""Proof on the operator's own host: the installed files, the parity tests, and a running deployment."""
