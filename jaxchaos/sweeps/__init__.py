"""Hyperparameter sweeps: argument checking, planning, scheduling, storage and replay.

Terms used throughout this package:

- A configuration is one assignment of values to the swept fields, and one row of a `ConfigTable`.
  The public API and the store call it a point.
- A run is the training of one configuration with one seed.
- A group is a set of configurations that share a compiled program and, for each seed, weights.
- A batch is a fixed number of a group's runs, which execute together under `vmap`.
- A manifest is the JSON record of a call that added configurations, and of their groups.
- A shard is a file of finished runs in a store.
"""
