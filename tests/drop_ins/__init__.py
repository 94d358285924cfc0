"""The drop-ins, called as engines call the originals."""
