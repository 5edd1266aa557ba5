"""One trainer for both stages, and the jobs that set it up."""
