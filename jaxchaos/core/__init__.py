"""Interfaces, components, file formats and resource limits."""
