"""Plain tensors from any Hugging Face model output, and evaluation that works on every version."""

from typing import TYPE_CHECKING

from outsan.errors import (
    OutsanError,
    OutsanWarning,
    StructureMismatchError,
    UnsupportedCacheError,
    UnsupportedValueError,
)
from outsan.lazy import on_first_use as _on_first_use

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
        "versions": "versions",
    }
    __getattr__, __dir__ = _on_first_use(globals(), _HOMES)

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
