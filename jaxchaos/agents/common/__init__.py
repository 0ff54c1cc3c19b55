"""Components and functions that several agents use."""
