"""The supervisor and the workers."""
