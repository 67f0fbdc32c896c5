"""The parts of a kernel that is computed in tiles: its arrays, operand rings, tile walk and epilogue."""
