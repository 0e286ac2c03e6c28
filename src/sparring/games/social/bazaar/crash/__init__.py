"""The Crash: firms that compete on price, and may all go bankrupt."""
