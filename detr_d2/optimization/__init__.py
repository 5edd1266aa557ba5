"""Ways to run a module faster without changing what it computes."""
