"""`ddp-lab verify`: from the sketches of a job, of its reference and of a control to a verdict."""
