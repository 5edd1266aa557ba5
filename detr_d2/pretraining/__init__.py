"""SimCLR: the meta-architecture, its views and its images."""
