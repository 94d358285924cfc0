"""The whole MLA layer: its configuration, its parameters, and the function of them."""
