"""Teach a segmenter new structures over time, without keeping old scans and without forgetting."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medcss.site.site import Site

__all__ = ["Site"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `medcss --help` pays for nothing.
    if name == "Site":
        from medcss.site.site import Site

        return Site
    raise AttributeError(f"module 'medcss' has no attribute '{name}'")
