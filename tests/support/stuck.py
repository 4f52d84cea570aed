"""Native calls that never return, for the tests of Stop.

Each prints "stuck" itself. After a `print` in the cell, Stop could land before the native call had begun, and
Python would answer it.
"""

from .needs import program
from .processes import compile_library

_SOURCE = r"""
#include <pthread.h>
#include <unistd.h>
static int announce(void) { return write(1, "stuck\n", 6) == 6; }
void pause_forever(void) {
    if (announce()) for (;;) pause();
}
void spin(void) {
    pthread_spinlock_t lock;
    pthread_spin_init(&lock, PTHREAD_PROCESS_PRIVATE);
    pthread_spin_lock(&lock);
    if (announce()) pthread_spin_lock(&lock);
}
void deadlock(void) {
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (announce()) pthread_mutex_lock(&lock);
}
"""


def stuck_library(folder):
    """The path of a library with `pause_forever`, `spin` and `deadlock`."""
    program("cc")
    return str(compile_library(folder, "stuck", _SOURCE, "-pthread"))
