"""Drafters in the formats of other engines."""

from leadout.export.jobs import Exported, Imported, export_drafter, export_gguf, import_drafter

__all__ = ["Exported", "Imported", "export_drafter", "export_gguf", "import_drafter"]
