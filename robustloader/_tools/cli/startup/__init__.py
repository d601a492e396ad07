"""This folder is put on PYTHONPATH by `robustloader run`."""
