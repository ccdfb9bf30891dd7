# Weights, gradients and optimizer state in bfloat16.
_target_: ddp_lab.training.precision.Precision
parameters: bfloat16
