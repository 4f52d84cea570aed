"""What `locate` runs inside a throwaway copy, beside the cell. Each probe writes what it sees to a journal."""
