"""Gradient descent on a simulated plan."""
