# float32 weights under bfloat16 autocast.
_target_: ddp_lab.training.precision.Precision
autocast: bfloat16
