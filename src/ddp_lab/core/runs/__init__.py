"""The run folder's format: its only writer and its only reader. Needs only the standard library."""
