"""Checks for pipelines that give wrong data and raise nothing. docs/checks.md shows each mistake."""
