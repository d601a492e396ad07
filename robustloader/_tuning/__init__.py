"""Timings, look-ahead, autotune and the diagnosis."""
