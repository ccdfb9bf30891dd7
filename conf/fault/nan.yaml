# The rank's loss is NaN from then on.
_target_: ddp_lab.training.faults.training.Nan
expect: non_finite
