"""The work of `robustloader profile`."""
