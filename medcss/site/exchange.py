"""Bundles out of a site and into it."""

from medcss.site.exporting import Export, export_bundle
from medcss.site.importing import Import, import_bundles

__all__ = ["Export", "Import", "export_bundle", "import_bundles"]
