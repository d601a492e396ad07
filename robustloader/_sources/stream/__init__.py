"""Iterable datasets: items that can only be read in order."""
