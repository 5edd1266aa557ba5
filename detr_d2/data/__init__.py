"""Datasets: one reader a format, one record type, one validator, one mapper."""
