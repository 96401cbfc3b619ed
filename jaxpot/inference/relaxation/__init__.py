"""`relax`: any potential on every region, through the dual of the consistency constraints."""
