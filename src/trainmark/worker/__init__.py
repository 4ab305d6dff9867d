"""All that runs inside the stack under test: Python 3.9 or later, relative imports only."""
