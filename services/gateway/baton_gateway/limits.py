"""Fixed limits on one request. Each is far above real use; those that depend on the host are settings."""

MAX_NESTING = 100
MAX_CONTAINERS = 262_144  # objects and lists: making each holds the GIL, and so every stream
MAX_TEXT_LENGTH = 4_000_000  # characters of one prompt: the tokenizer takes over 100 bytes for each
MAX_N = 128
MAX_CHOICES = 1024  # prompts times `n`
MAX_PROMPT_SCORES = 2**23  # tokens of the prompts, times their choices, times alternatives and the token
MIN_REQUEST_MEMORY = 2**30  # bytes that all the requests in flight may hold
REQUEST_MEMORY_IN_BODIES = 64  # or this many times --max-body-size, if that is more
LARGE_REQUEST_MEMORY = 8 * 2**20  # a request that holds more leaves the last quarter to others
LARGE_REQUEST_CHOICES = 16  # a request that has more leaves the last sixteenth to others
MAX_MESSAGES = 16_384
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_SALT_LENGTH = 1024
MAX_TOOLS = 512
# All the schemas of one grammar together. Members are the keys and list items outside `enum` lists.
MAX_SCHEMA_BYTES = 512 * 1024
MAX_SCHEMA_MEMBERS = 32_768
MAX_OPTIONAL_PROPERTIES = 8192  # each takes some of the 65,536 symbols that llguidance has
MAX_SCHEMA_WIDTH = 2048  # members of one object or list: compiling takes time in their square
