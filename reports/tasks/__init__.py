"""What a model is for, and the figures by which its users judge it."""
