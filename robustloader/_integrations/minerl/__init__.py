"""The parts of `robustloader.minerl`."""
