"""What kernels are built with: compilation and its disk cache, threads, and the choice of device."""
