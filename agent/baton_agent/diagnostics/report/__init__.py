"""Turns the nodes' events into findings, a summary and a bundle."""
