import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each `train()` collects cycles, and walking all that is imported would take most of a test's time."""
    gc.freeze()
    yield
    gc.unfreeze()
