"""Learner-independent building blocks: replay, normalisation, features, ridge and returns."""
