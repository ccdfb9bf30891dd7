"""What makes fine-tuning fast: kernels, CUDA graphs and compilation. Nothing outside `sft` imports it."""
