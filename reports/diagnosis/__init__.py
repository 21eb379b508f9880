"""Where in a file its error comes from."""
