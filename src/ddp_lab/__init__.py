"""ddp_lab"""
