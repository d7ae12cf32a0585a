"""Features of which the kernel knows nothing. Each wraps it, or is a writer."""
