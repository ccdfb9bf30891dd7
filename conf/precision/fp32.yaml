# float32 throughout, with TensorFloat-32 off.
_target_: ddp_lab.training.precision.Precision
