"""The error of a primitive that cannot keep an explicit sharding. JAX does not export its class."""

from .optional import optional


def is_sharding_type_error(error: BaseException) -> bool:
    if error_class := optional("jax._src.core:ShardingTypeError"):
        return isinstance(error, error_class)
    return "shard" in str(error).lower()
