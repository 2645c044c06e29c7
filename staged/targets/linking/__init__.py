"""What turns kernels into a program that runs without Python: its steps, its data and a linker."""
