"""How each sort of object is taken apart, made again and patched. `table` chooses the kind for a class."""
