"""What the services say to each other. Only `codec`, `sockets` and `endpoint` need more than numpy."""
