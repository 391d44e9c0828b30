"""Plain tensors from any Hugging Face model output, and evaluation that works on every version."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from outsan.errors import (
    OutsanError,
    OutsanWarning,
    StructureMismatchError,
    UnsupportedCacheError,
    UnsupportedValueError,
)

if TYPE_CHECKING:
    from outsan import versions as versions
    from outsan.caches import from_legacy, to_legacy
    from outsan.checks import Finding, Report, check, rehearse
    from outsan.collect.collector import Collector, gather
    from outsan.plain.compare import Comparison, compare
    from outsan.plain.describe import describe
    from outsan.plain.sanitize import sanitize
    from outsan.predictions.predict import predict
    from outsan.predictions.result import Predictions
    from outsan.registry import register
    from outsan.training.ddp import ddp_safe
    from outsan.training.indices import indices
    from outsan.training.patch import patch, unpatch
else:
    # Loaded on first use: the command's --help and the pytest plugin import this package, and must not
    # wait for torch.
    _HOMES = {
        "Collector": "collect.collector",
        "Comparison": "plain.compare",
        "Finding": "checks",
        "Predictions": "predictions.result",
        "Report": "checks",
        "check": "checks",
        "compare": "plain.compare",
        "ddp_safe": "training.ddp",
        "describe": "plain.describe",
        "from_legacy": "caches",
        "gather": "collect.collector",
        "indices": "training.indices",
        "patch": "training.patch",
        "predict": "predictions.predict",
        "register": "registry",
        "rehearse": "checks",
        "sanitize": "plain.sanitize",
        "to_legacy": "caches",
        "unpatch": "training.patch",
    }

    def __getattr__(name):
        if name == "versions":
            return _import_module("outsan.versions")
        if name not in _HOMES:
            raise AttributeError(f"module 'outsan' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"outsan.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Collector",
    "Comparison",
    "Finding",
    "OutsanError",
    "OutsanWarning",
    "Predictions",
    "Report",
    "StructureMismatchError",
    "UnsupportedCacheError",
    "UnsupportedValueError",
    "check",
    "compare",
    "ddp_safe",
    "describe",
    "from_legacy",
    "gather",
    "indices",
    "patch",
    "predict",
    "register",
    "rehearse",
    "sanitize",
    "to_legacy",
    "unpatch",
]
