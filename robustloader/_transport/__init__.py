"""Moving messages and batches between processes."""

LARGEST_PACKET = 64 << 10  # a longer message takes a slower way
