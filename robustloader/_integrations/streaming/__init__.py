"""Mosaic Streaming and litdata, which know their own positions."""
