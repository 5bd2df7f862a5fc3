"""Where the bytes and the stack of any ELF binary go."""
