import os

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Most tests compile a tiny program and run it once, so optimizing it takes longer than it saves.
# These flags concern code generation. XLA's passes over the program still run.
QUICK_COMPILATION = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
# JAX 0.10 still has XLA's older code generator, which compiles in half the time.
HAS_OLDER_GENERATOR = jax.__version_info__ < (0, 11)
if HAS_OLDER_GENERATOR:
    QUICK_COMPILATION.append("--xla_cpu_use_fusion_emitters=false")


def pytest_addoption(parser):
    parser.addoption(
        "--one-device",
        action="store_true",
        help="run as on a laptop, and not on 8 devices, with the fast paths for small arrays too",
    )
    parser.addoption(
        "--thorough",
        action="store_true",
        help="compile as users do, try more cases of each law, and train the examples in full",
    )


def pytest_configure(config):
    # Many tests start an interpreter, which inherits these settings.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each would compile its imports again
    is_thorough = config.getoption("thorough")
    if not is_thorough:
        os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))
    jax.config.update("jax_num_cpu_devices", 1 if config.getoption("one_device") else 8)
    settings.register_profile(
        "seeded",
        max_examples=50 if is_thorough else 20,  # Most examples compile. Quick tests ask for more.
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def as_on_a_laptop(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("one_device"):
            from .run.support import lower_thresholds

            lower_thresholds(patch)
            patch.setattr(jax, "make_mesh", lambda *_, **__: pytest.skip("needs several devices"))
        yield


@pytest.fixture(scope="module", autouse=True)
def default_generator_for_the_fast_paths(request):
    """The tests in tests/run compare bits, and the older generator changes a NaN's payload."""
    with pytest.MonkeyPatch.context() as patch:
        if HAS_OLDER_GENERATOR and request.module.__name__.startswith("tests.run."):
            from jax._src import compiler

            def get_compile_options(*args, **kwargs):
                options = original(*args, **kwargs)
                options.env_option_overrides += [("xla_cpu_use_fusion_emitters", True)]
                return options

            original = compiler.get_compile_options
            patch.setattr(compiler, "get_compile_options", get_compile_options)
        yield


@pytest.fixture
def default_promotion():
    """JAX's own settings, for code that is written as a user would write it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
