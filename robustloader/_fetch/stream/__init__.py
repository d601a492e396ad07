"""`IterableDataset`s."""
