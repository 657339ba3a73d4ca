"""How much memory Python takes for a piece of work."""

import tracemalloc


def peak_bytes(work):
    """The lesser of two runs.

    One may also pay for an import, or for a new table of interned strings, which is 15 MB beside torch.
    """
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            work()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
