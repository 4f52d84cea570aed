"""Which thread is running."""

import threading


def in_main_thread() -> bool:
    """Only the main thread runs signal handlers, or may set them."""
    return threading.current_thread() is threading.main_thread()
