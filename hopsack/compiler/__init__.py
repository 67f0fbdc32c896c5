"""The entry points that tie scheduling, lowering and the runtime together."""
