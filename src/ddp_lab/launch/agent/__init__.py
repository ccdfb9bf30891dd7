"""The agent: the small process that stays with each rank, under every launcher.

A rank that is killed can report nothing, and a launcher may not tell how it died. So its agent writes down how it
ended. There are two kinds:

    parent    starts one of the lab's own ranks as its child, writes its log, and ends it when the supervisor is gone
    sidecar   stands beside a user's script, which does not need it and cannot notice it
"""

GRACE_S = 2.0  # from SIGTERM to SIGKILL
SCRIPT_GRACE_S = 30.0  # the same for a script, as under torchrun
