"""How adapters and updated weights reach every service: the messages, the store of copies, and its mirror."""
