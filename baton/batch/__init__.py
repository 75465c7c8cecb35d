"""`baton run-batch`: answers a file of requests in OpenAI's batch format, and can resume."""
