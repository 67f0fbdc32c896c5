"""`Schedule`, its stages, and the primitives that users and automatic schedulers call on them."""
