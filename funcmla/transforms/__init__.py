"""Ways of running an attention function that do not change its answer."""
