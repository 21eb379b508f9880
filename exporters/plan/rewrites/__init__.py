"""Changes that suit a plan to its target, and alter no result beyond rounding."""
