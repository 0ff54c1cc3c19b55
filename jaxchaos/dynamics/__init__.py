"""Numerical methods for maps and vector fields, independent of tasks and agents."""
