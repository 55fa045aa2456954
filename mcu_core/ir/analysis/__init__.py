"""Facts about operators that kernel generators of any instruction set need."""
