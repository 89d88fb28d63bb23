"""Reads the few fields of audio containers that the decoding libraries do not check.

Both libsndfile and FFmpeg believe a header that states too few samples, and both read several
kinds of truncated file without reporting an error. No sound is decoded here.
"""

import mmap

# A file's content, in memory or mapped from the disk.
FileBytes = bytes | mmap.mmap

# A stated size from here up is a placeholder. Programs that write to a pipe cannot go back to the
# header, so they state 2 or 4 GB.
PIPED_SIZE = 0x7FFF0000

# Some programs count the header among the samples, so a stated size may be off by this much.
SIZE_TOLERANCE = 44
