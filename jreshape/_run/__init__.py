"""Running a program in NumPy or in JAX. Start at `runner.py`, which alone uses `fast/`."""
