"""Collating as torch does, with fewer copies."""
