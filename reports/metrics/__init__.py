"""The figures of a file, and the limits that they are held to."""
