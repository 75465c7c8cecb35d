"""The `baton` command. Python modules are private: the commands, flags and routes are the interface."""
