"""The remedies, by subject. The entries of the catalogue choose among them."""
