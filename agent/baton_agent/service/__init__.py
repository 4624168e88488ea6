"""A node as a system service: its files, its user, its settings and its unit."""
