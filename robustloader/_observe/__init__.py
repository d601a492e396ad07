"""Telling the user: events, log files, the saved quarantine, and the wording of messages."""
