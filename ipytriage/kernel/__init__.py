"""The `fork` back end: cells run in place in a child kernel, beside a standby that takes over if one dies.

    front end <══> proxy            the process that Jupyter started; it keeps the sockets and runs no user code
                     ║
                   child kernel     holds the variables, and runs every cell in place
                     ┊
                   standby          a stopped copy from before the cell, or from its last checkpoint
                   monitor          traces the child kernel; takes, drops and revives standbys

`runner` reads top to bottom as an isolated cell's life, on any back end, and `outcome` holds its rules. `in_place`
gives the steps on this back end, and `protection` covers the cells that are not isolated.
"""
