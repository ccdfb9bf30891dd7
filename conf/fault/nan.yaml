# The rank's loss is NaN from then on.
_target_: ddp_lab.faults.training.Nan
expect: non_finite
