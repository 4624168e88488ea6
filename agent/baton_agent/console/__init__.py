"""The web console: one page, and the routes that it reads."""
