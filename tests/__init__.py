"""A package, so that the tests of a peer that installs its own do not shadow these."""
