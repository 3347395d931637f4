"""`check_same` and `find_pattern`: comparing a port with its reference by their values."""
