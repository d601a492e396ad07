"""The processes that do the jobs: one interface, and an implementation for Linux and one for any system."""
