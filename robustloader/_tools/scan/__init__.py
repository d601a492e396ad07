"""Loading every sample of a dataset under supervision."""
