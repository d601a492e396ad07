"""The trainer's side: the iterator and its pool of workers."""
