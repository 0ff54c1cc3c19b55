"""Reinforcement learning agents, one per module."""
