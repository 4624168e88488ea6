"""The agent: it serves the API, supervises workers and stores models."""
