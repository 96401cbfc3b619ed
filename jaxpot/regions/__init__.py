"""Region graphs: which regions, their order, and their counting numbers."""

__all__ = []
