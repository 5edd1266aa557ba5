"""Labelled datasets: one module a format, one record type, one validator."""
