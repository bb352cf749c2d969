"""The built-in op packages. They use only the hooks and exports that any plugin has, and their own kernels."""
