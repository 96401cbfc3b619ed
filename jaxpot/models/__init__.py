"""Graphical models: the record, builders and file formats."""

__all__ = []
