"""What a script's ranks write down for `ddp-lab verify`, and what they do to be comparable with a reference."""
