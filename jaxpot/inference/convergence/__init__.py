"""From sweeps to an equilibrium, and to its derivatives."""
