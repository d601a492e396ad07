"""Coordination with the other ranks of a distributed job."""
