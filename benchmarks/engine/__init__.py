"""Racing vLLM's MLA backends in whole engines."""
