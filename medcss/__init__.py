"""Teach a segmenter new structures over time, without keeping old scans and without forgetting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medcss.errors import MedcssError
    from medcss.io.check import check
    from medcss.io.convert import convert
    from medcss.io.volume import Segmentation, Volume
    from medcss.privacy.audit import audit
    from medcss.protocols.benchmark import Benchmark
    from medcss.site.comparison import compare
    from medcss.site.predictor import Predictor
    from medcss.site.site import Site
    from medcss.site.validation import validate

__all__ = [
    "Benchmark",
    "MedcssError",
    "Predictor",
    "Segmentation",
    "Site",
    "Volume",
    "audit",
    "check",
    "compare",
    "convert",
    "validate",
]

_HOMES = {
    "Benchmark": "protocols.benchmark",
    "MedcssError": "errors",
    "Predictor": "site.predictor",
    "Segmentation": "io.volume",
    "Site": "site.site",
    "Volume": "io.volume",
    "audit": "privacy.audit",
    "check": "io.check",
    "compare": "site.comparison",
    "convert": "io.convert",
    "validate": "site.validation",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `medcss --help` pays for nothing.
    if name not in _HOMES:
        raise AttributeError(f"module 'medcss' has no attribute '{name}'")
    return getattr(import_module(f"medcss.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
