"""Training data as people have it, checked and turned into tokens."""
