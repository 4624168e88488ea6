"""What should run, and where."""
