"""Config keys, and reading them from files and command lines."""
