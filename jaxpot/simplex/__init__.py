"""Potentials, their normaliser and its derivative rules."""

__all__ = []
