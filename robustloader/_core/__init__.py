"""The rules and the records that they work on. Nothing here does I/O, reads a clock or imports torch."""
