"""Adapters for environments from other libraries."""
