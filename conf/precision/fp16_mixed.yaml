# float32 weights under float16 autocast, with loss scaling.
_target_: ddp_lab.training.precision.Precision
autocast: float16
loss_scaling: true
