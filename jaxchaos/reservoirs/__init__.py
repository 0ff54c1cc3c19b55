"""Reservoirs: fixed recurrent networks that any agent can use as a feature map."""
