"""Verbs of several arrays: a plan for each operand, a operation, and a plan for each result."""
