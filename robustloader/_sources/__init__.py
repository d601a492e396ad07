"""The two kinds of dataset, map-style (`keyed`) and `stream`, behind one interface."""
