"""Other projects' weights files, in our terms."""
