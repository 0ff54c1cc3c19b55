"""Grid worlds, and the parser of their maps."""
