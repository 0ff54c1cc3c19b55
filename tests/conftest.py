import gc
import os

import hypothesis
import jax
import pytest

gc.set_threshold(100_000)  # Tracing makes millions of objects, and frees few by collection.
os.environ["MPLBACKEND"] = "Agg"
jax.config.update("jax_traceback_in_locations_limit", 0)  # Source locations slow lowering down.
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def on_the_cpu(monkeypatch):
    """A GPU would run a small sweep as a single block."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield
