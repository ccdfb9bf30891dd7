"""From a probe's run folder to the step time of bucket sizes that were not tried."""
