"""The fault harness: real workers under seeded faults, checked against torch."""
