"""A user's function as a program, and the edits made to it."""
