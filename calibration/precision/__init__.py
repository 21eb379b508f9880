"""Which kernel runs each node, and in which encodings."""
