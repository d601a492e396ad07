"""Map-style datasets: samples that can be loaded again by key."""
