"""From the loop IR to SPIR-V, written directly: LLVM's SPIR-V target aborts on ordinary input."""
