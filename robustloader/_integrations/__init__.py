"""Protecting loaders that other code builds."""
