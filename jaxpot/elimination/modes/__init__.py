"""The most probable state of all the variables or of some, with a certain bound."""
