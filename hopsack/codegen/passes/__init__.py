"""The passes from tile IR to tile IR, which `lower.py` lists in order. None imports another."""
