"""Turning keys into a batch. The same code runs in a worker and, with no workers, in the trainer."""
