"""`robustloader.cached`: results that all of a trainer's workers and epochs share."""
