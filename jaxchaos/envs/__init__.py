"""Environments: small tasks, mazes, chaotic systems, wrappers and adapters."""
