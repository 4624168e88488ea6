"""Sets up, locks and packages Baton. It runs on the system's Python, 3.10 or later, before the pinned one exists."""
