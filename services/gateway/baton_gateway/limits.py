"""Fixed limits on one request. Each is far above real use; those that depend on the host are settings."""

MAX_NESTING = 100
MAX_CONTAINERS = 262_144  # JSON objects and lists: building them holds the GIL, which stalls every stream
MAX_TEXT_LENGTH = 4_000_000  # characters in one prompt: the tokenizer needs over 100 bytes for each
MAX_N = 128
MAX_CHOICES = 1024  # prompts times `n`
MAX_PROMPT_SCORES = 2**23  # prompt tokens x `n` x (`prompt_logprobs` + 1)
MAX_MESSAGES = 16_384
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 128
MAX_SALT_LENGTH = 1024
MAX_TOOLS = 512
# These apply to all of a grammar's schemas together. A member is a key, or a list item outside an `enum`.
MAX_SCHEMA_BYTES = 512 * 1024
MAX_SCHEMA_MEMBERS = 32_768
MAX_OPTIONAL_PROPERTIES = 8192  # each uses some of llguidance's 65,536 symbols
MAX_SCHEMA_WIDTH = 2048  # members of one object or list: compile time is quadratic in them
MAX_IMAGE_BYTES = 32 * 2**20  # of one file
MAX_IMAGE_PIXELS = 60_000_000  # a phone's 50-megapixel photo fits
MAX_ASPECT_RATIO = 200
MAX_JPEG_SCANS = 500  # a progressive JPEG has about ten, and each is a pass over the whole image
MAX_URL_LENGTH = 16_384  # of an image that is fetched. yarl keeps the latest URLs that it has parsed
MAX_REDIRECTS = 5  # of an image's URL
IMAGE_FETCH_SECONDS = 10  # for one image, with its redirects
