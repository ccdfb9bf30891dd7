"""The small process above each rank, under every launcher.

A rank that is killed can report nothing, and a launcher may not tell how it died. So its keeper
writes its log and its exit status, and ends it when the supervisor is gone.
"""

GRACE_S = 2.0  # from SIGTERM to SIGKILL
