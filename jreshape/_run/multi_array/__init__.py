"""Running a verb of several arrays."""
