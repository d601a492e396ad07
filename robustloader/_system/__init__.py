"""The thin layer over Linux and multiprocessing."""
