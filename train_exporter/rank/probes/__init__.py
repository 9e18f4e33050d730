"""Hooks inside a rank. They record on the board and return."""
