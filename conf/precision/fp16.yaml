# Weights, gradients and optimizer state in float16, without loss scaling.
_target_: ddp_lab.training.precision.Precision
parameters: float16
