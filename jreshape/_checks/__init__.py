"""The checks that run a function: `check_backward`, `check_flow` and `check_same`."""
