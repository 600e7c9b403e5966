"""Finite jobs: a board of tasks, a loop for each host that fills its cards from it, and the commands around them."""
