"""The generalised INF and mirror descent."""

__all__ = []
