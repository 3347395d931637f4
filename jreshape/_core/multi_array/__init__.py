"""Verbs of several arrays, worked out for their operands' shapes."""
