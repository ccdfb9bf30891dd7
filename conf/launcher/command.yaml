# Runs your own command once, as it is. `ddp-lab watch -- torchrun ...` chooses this.
_target_: ddp_lab.launch.launchers.command.Command
