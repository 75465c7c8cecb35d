"""The protocol between the services: messages, their encoding, sockets, and the checks on transferred KV."""
