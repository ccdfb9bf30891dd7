# The rank all-reduces a longer tensor than the others.
_target_: ddp_lab.training.faults.training.WrongTensor
expect: collective_mismatch
length: 12
