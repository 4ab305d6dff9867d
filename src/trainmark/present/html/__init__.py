"""Pages for a browser: each one file, which needs no network."""
