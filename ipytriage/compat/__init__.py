"""What the child kernel needs of the private parts of CPython, IPython, ipykernel and other libraries."""
