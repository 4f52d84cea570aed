"""Native stacks: ELF files, DWARF unwind tables and symbol names."""
