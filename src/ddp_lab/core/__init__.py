"""The job and the run folder: what every other package agrees on.

It needs only the standard library, and imports nothing else of the lab.
"""

VERSION = "0.1.0"
