import pytest


@pytest.fixture(autouse=True)
def as_users_write(default_promotion):
    """The models here broadcast and promote as JAX allows by default."""
