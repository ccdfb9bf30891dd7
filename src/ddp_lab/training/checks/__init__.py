"""Whether the training computed the right thing."""
