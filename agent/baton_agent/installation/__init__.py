"""Puts releases under a prefix, changes which one runs, and takes them away."""
