# @package _global_
label: all checks in fp32
