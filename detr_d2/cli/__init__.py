"""Argument parsing. Nothing heavy is imported until a command runs."""
