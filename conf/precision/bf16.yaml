# Weights, gradients and optimizer state in bfloat16.
_target_: ddp_lab.precision.Precision
parameters: bfloat16
