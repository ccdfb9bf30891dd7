# float32, with products in TensorFloat-32.
_target_: ddp_lab.training.precision.Precision
tf32: true
