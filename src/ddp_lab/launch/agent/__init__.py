"""The small process that stays with each rank, under every launcher.

A rank that is killed can report nothing, and a launcher may not tell how it died. So another process writes down how
it ended. Above one of the lab's own ranks stands an agent, which also writes its log, and ends it when the supervisor
is gone. Beside a user's script stands an agent, which the script does not need and cannot notice.
"""

GRACE_S = 2.0  # from SIGTERM to SIGKILL
SCRIPT_GRACE_S = 30.0  # the same for a script, as under torchrun
