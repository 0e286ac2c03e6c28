"""Other libraries' environments as games. Each episode gets an environment of its own."""
