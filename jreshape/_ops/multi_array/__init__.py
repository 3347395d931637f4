"""The verbs that take or return several arrays, and their plans."""
