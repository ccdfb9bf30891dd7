"""Evidence from a job that ran without the lab: its logs, its flight-recorder dumps and its stacks."""
