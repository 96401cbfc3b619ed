"""Free energies, the diffusion, and exact inference."""

__all__ = []
