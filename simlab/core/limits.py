"""The largest inputs that simlab accepts. docs/formats.md lists them."""

import math

from simlab.core.errors import SimlabError

MAX_DRAFT_TOKENS = 1024
MAX_REQUEST_TOKENS = 262_144
MAX_PROMPT_TOKENS = 16_777_216
MAX_GRID_SETTINGS = 100_000
MAX_LINE_CHARS = 256 * 2**20
MAX_DOCUMENT_BYTES = 512 * 2**20  # This is for a file that has to be read whole, such as one JSON array.
MAX_CHAT_TURNS = 500  # These are the assistant's answers in one saved chat.
MAX_CHAT_CHARS = 128 * 2**20  # This is for the prompts of all those answers together.
MAX_TOML_DEPTH = 32
MAX_REPLY_BYTES = 256 * 2**20  # This is for one reply of a server, whole or streamed.
MAX_REPLY_FIGURE = 10**15  # This is for a count or a time in such a reply.
MAX_SURPLUS_TOKENS = 64  # A server may pass a request's budget by this much, to finish a character or a round.
MAX_LAYERS = 1000  # This is for a model's config.json.
MAX_IGNORE_PATTERNS = 500  # A quantiser's list of layers may have this many patterns, and any number of names.
# A packed file may unpack to this many times its size, or else to the size below for its kind.
MAX_UNPACKING_RATIO = 200
MAX_UNPACKED_TEXT_BYTES = 64 * 2**20
MAX_UNPACKED_PARQUET_BYTES = 512 * 2**20  # This is for a whole table, or one row group of a trace.
MAX_BATCH_SIZE = 4096
MAX_LOAD_REQUESTS = 1_000_000  # This is for one run.
MAX_LOAD_SEEDS = 100
MAX_LOAD_ROWS = 10_000  # The rows are the settings times the loads.
MAX_LOAD_SERVED = 200_000_000  # One call serves its requests times its seeds times its rows.
MAX_TABLE_ROWS = 2000  # This is for the measured sweeps in one file.
MAX_TREE_TOPK = 64
MAX_TREE_STEPS = 32
MAX_TREES = 64  # One trace holds this many shapes.
MAX_NGRAM = 64
MAX_ENGINE_NGRAM = 1024  # This is llama.cpp's own limit.
MAX_CORPUS_TOKENS = 2**24
MAX_STACK_DRAFTERS = 8
MAX_GRID_DRAFTERS = 10_000
MAX_KEPT_TOP = 256
MAX_RECORDED_DRAFTERS = 64
MAX_GRID_COSTS = 1000  # This is for the combinations of a sweep's costs and acceptances.
MAX_SIGNAL_NUMBERS = 4096  # This is for all the signals of one drafted token together.


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise SimlabError(f"{name} must lie between {low:,} and the limit of {high:,}, but is {value}.")


def check_sampling(temperature: float, top_p: float, top_k: int, seed: int) -> None:
    if not (0 <= temperature < math.inf and 0 < top_p <= 1 and top_k >= 0 and seed >= 0):
        raise SimlabError("--temperature, --top-k and --seed are 0 or more, and --top-p lies above 0, up to 1.")
    if not temperature and (top_k or top_p < 1):
        raise SimlabError("--top-p and --top-k do nothing at temperature 0. Give a --temperature too.")
