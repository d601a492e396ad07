"""A loader's saved state."""
