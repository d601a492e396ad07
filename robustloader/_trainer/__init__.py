"""What runs in the process that iterates the loader."""
