"""What every other package uses: errors, files, seeds, names and a user's code."""
