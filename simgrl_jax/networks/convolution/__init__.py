"""The convolution stack, and its kernels for each device."""
