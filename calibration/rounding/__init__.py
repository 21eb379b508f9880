"""From float weights to codes."""
