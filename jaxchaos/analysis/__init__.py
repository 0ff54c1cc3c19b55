"""Exact values, Lyapunov exponents, exploration metrics and statistics over seeds."""
