"""What is measured of each step. Each part listens to the loop, and adds to that step's line."""
