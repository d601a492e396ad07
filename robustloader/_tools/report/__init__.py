"""From a log folder to an account of what happened."""
