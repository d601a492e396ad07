"""What the processes say to each other, and how batches travel."""
