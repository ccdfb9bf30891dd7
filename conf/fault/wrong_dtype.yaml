# The rank all-reduces int32 against float32, which completes with wrong values.
_target_: ddp_lab.training.faults.training.WrongTensor
expect: collective_mismatch
dtype: int32
