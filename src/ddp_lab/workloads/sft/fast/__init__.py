"""What makes fine-tuning fast: Triton kernels, CUDA graphs and a one-pass AdamW. Nothing outside `sft` imports it."""
