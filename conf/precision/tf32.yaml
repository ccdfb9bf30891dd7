# float32, with products in TensorFloat-32.
_target_: ddp_lab.precision.Precision
tf32: true
