"""A copy of a process as it was at its death, for `%debug` and `%triage keep`.

    dying process ── fork, in the handler that answers the monitor ──> post-mortem copy: closes its files, and waits
    kernel ───────── connects by name, and asks ─────────────────────> forks again for each request, so that a
                                                                       second crash ends only that request

The copy ends when it is released, when memory is short, or when its *keeper* ends. The keeper is the process that
Jupyter started as the kernel.
"""
