"""One machine: its state folder, its resources and its workers."""
