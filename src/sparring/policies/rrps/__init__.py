"""Policies for repeated rock-paper-scissors that follow a whole episode."""
