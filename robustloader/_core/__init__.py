"""The decision rules and their data types. Nothing here does I/O, reads a clock or imports torch."""
