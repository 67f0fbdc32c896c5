"""Tile IR: its expressions, statements and layouts, its printer and its verifier."""
