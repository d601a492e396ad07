"""A worker process. Its one entry point is `main.work`."""
