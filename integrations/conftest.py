from tests.conftest import _fresh_accelerate, pytest_sessionfinish

__all__ = ["_fresh_accelerate", "pytest_sessionfinish"]
