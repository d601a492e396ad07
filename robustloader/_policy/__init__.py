"""Decisions. Nothing here does I/O, reads a clock or imports torch: facts come in as arguments."""
