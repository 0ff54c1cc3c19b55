"""Saving and loading runs, with migrations from earlier file formats."""
