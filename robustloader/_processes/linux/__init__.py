"""A supervisor process, which forks or spawns the workers."""
