"""The process that starts, watches, kills and replaces workers. Its one entry point is `main.supervise`."""
