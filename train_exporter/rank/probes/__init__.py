"""One probe for each thing observed inside a rank. Its hooks store numbers on the board and return."""
