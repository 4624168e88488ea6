"""Serves a model that makes vectors. Like the engine, it stands above both backends."""
