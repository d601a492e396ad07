"""Every use of the operating system, and of private parts of torch, numpy and Python."""
