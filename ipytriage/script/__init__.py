"""`ipytriage run`: a script runs as `python` would run it, and a watcher beside it writes the report.

    shell ── script       The process that was started becomes the script, with its pid and descriptors.
               ┊ ptrace
             watcher      It is in a session of its own. Linux tells the shell of the script's end only when
                          the tracer lets go, so the report comes first.

Without ptrace nothing can hold back the news of a death, so the watcher is the script's parent instead:

    shell ── watcher ── script        The watcher passes signals on, and ends as the script did.
"""

from .launch import run_script

__all__ = ["run_script"]
