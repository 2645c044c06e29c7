"""What the runtimes of Vulkan and OpenCL share: the sizes, order and pace of launches."""
