"""Flash-style attention in Triton. Importing a module from here may import triton."""
