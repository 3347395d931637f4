"""Every use of a private name of JAX, Flax or CPython. tests/internals/ checks each one."""
