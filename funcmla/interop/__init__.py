"""funcmla behind other libraries' interfaces."""
