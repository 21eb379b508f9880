"""Replaces activations by others that the target runs for less."""
