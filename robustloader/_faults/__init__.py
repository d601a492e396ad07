"""What a failure is, and what to do about it. Nothing here does I/O, reads a clock or imports torch."""
