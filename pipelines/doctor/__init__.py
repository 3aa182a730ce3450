"""Checks of a machine or a cluster, each with its remedy."""
