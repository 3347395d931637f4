"""The shape arithmetic of the verbs that take or return several arrays."""
