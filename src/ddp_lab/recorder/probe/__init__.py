"""`probe_buckets`: measures in the rank what `tune` predicts from. It needs only torch."""
