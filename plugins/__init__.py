"""The built-in op packages. They register through the same hooks, and use the same API, as any other plugin."""
