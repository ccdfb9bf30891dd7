# The rank trains on its neighbour's batches from then on.
_target_: ddp_lab.training.faults.training.DuplicateData
expect: duplicate_data
