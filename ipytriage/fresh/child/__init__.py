"""The child's side: it runs one cell in an IPython shell whose every output goes to the kernel."""
