"""What code is generated for, the form in which it reaches a runtime, and LLVM and the linker."""
