"""The laws, applied to every composition and backend."""
