"""Windows and macOS: the trainer spawns the workers, and one of its threads supervises them."""
