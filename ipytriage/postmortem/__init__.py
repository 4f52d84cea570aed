"""A copy of a process as it was at its death, for `%debug` and `%triage keep`.

    dying process ── fork, in the handler that answers the monitor ──> post-mortem copy: lets go of files, and waits
    kernel ───────── connects by name, and asks ─────────────────────> forks again for each request, so that a
                                                                       second crash ends only that request

The copy ends when it is told to, when memory is short, and with the process that was started as the kernel.
"""
