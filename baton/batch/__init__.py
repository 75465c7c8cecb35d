"""`baton run-batch`: OpenAI's batch file in, and its file of results out."""
