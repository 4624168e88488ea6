"""Everything that exists once, above the backends: scheduling, sampling and text."""
