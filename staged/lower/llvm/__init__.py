"""From the loop IR to LLVM IR, and on to machine code."""
