"""In the rank: writes down what the diagnosis needs. It may run in a user's environment that has only torch."""
