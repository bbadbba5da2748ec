"""The fixed limits on a request. `docs/operations.md` lists them for users."""

MAX_FIELDS = 256
MAX_N = 128
MAX_PROMPTS = 2048
MAX_CHOICES = 2048
MAX_PROMPT_IDS_OF_ALL_CHOICES = 1 << 24
MAX_SCHEMA_BYTES_OF_ALL_CHOICES = 128 << 20
MAX_PROMPT_SCORES = 1 << 21
MAX_EXPERT_BYTES = 256 << 20
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 120  # vLLM takes 128, and the model's EOS ids are added to these.
MAX_BIASES = 1024
MAX_ALLOWED_IDS = 1024  # vLLM's sampler has room for this many.
MAX_SCHEMA_BYTES = 1 << 20
MAX_TAG_BYTES = 4 * MAX_SCHEMA_BYTES  # A tag that the gateway builds holds many schemas.
MAX_GRAMMAR_CHOICES = 4096
MAX_TOP_LOGPROBS = 128
