"""`check_flow`: which positions of an input may affect which positions of a result."""
