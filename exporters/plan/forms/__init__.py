"""The integer forms of activations."""
