"""Makes a fusion of a Python function, with run-time sizes wherever that is safe."""
