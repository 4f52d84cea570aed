"""A handler says how one sort of object is taken apart, made again and patched. `table` chooses it."""
