# float32 weights under bfloat16 autocast.
_target_: ddp_lab.precision.Precision
autocast: bfloat16
