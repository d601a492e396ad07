"""Making batches from a dataset, and deciding what to do about its failures."""
