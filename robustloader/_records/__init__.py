"""The files in a log folder. docs/formats.md describes them."""
