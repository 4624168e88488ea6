"""Answers that must follow a grammar: built and tried on the first slice, enforced on the last."""
