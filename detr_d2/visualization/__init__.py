"""Pictures of detections and attention, charts, and the report."""
