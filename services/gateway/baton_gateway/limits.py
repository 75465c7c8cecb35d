"""Fixed limits on one request. Each is far above real use; those that depend on the host are settings."""

MAX_NESTING = 100
MAX_N = 128
MAX_CHOICES = 1024  # prompts times `n`
MAX_MESSAGES = 16_384
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_SALT_LENGTH = 1024
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 512 * 1024  # all the schemas of one grammar together
