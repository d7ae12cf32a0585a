"""What the engine can do without. Each file wraps the kernel, or is a writer."""
