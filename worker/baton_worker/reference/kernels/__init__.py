"""Float32 arithmetic on weights of any floating type, and attention over a paged cache."""
