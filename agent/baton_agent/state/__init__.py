"""A node's stored state as a whole: its format, its backups, and its removal."""
