"""The connection from each rank's agent to the supervisor's control server, for ranks that may be on other hosts.

It carries the job to the ranks, their files back where no file system is shared, and the order to stop.
It never carries a secret, and nothing on it is unpickled. A client sends, in this order:

    hello       who it is; the server answers `admitted`, and `welcome` once it knows rank 0's port
    ready       whether it sees the supervisor's run folder
    ping        every second or so; the server answers `state`, and also sends that when it changes
    file        a piece of one of the rank's files
    signalled   somebody other than the supervisor told it to stop
    exited      the rank has ended, and all its files were sent
"""

SERVER_VARIABLE = "DDP_LAB_SERVER"  # PORT ADDRESS...
KEY_VARIABLE = "DDP_LAB_KEY"
