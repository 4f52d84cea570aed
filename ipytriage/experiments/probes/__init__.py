"""A probe runs beside the cell in a throwaway copy, for locate or minimize, and writes what it sees to a journal."""
