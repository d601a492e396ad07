"""`StatefulDataLoader`: saving a position in an epoch, and going on from it."""
