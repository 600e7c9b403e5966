"""Finite jobs: each has a board of tasks, and one scheduler starts them, through a loop for each host."""
