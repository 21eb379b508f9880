"""What the samples show of each tensor, and of how much the outputs feel it."""
