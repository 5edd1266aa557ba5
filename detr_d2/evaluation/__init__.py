"""AP, PQ, error analysis and the report."""
