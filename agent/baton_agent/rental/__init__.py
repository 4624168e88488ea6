"""Machines rented on vast.ai, and the record that keeps any from being forgotten."""
