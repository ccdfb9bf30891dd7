"""A job's output: `lines` are found, the `parser` sorts them into attempts, and their `processes` become `ranks`."""
