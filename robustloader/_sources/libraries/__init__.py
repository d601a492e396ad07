"""Adapters for libraries whose streams can be opened at any position."""
