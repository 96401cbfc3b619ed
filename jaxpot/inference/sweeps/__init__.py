"""One sweep of the diffusion: its potential, its logic, and the faster forms that it can take."""
