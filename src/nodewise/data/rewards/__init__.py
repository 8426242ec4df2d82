"""Scores answers: graders, users' functions, and the processes that run them."""
