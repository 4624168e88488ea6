"""The oracles of `baton verify NAME`. They share no arithmetic and no loop with the backends that they check."""
