"""What `infer` does, from the cheapest answer to an exact one."""
