"""The names of a checkpoint's files. A stem is the last part of a prefix, and may be empty."""

import re

STATE = "checkpoint"
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
VARIABLES = "variables"
ASSETS = "assets"

SHARD = re.compile(r"(?P<stem>.*)\.data-(?P<id>[0-9]{5,})-of-(?P<count>[0-9]{5,})", re.DOTALL)
V1_SHARD = re.compile(r"(?P<stem>.*)-(?:[0-9]{5}|\?{5})-of-(?P<count>[0-9]{5})", re.DOTALL)
COMPANION = re.compile(r"\.(?:index|meta|data(?:-[0-9?]+-of-[0-9?]+)?)$")
"""The ending of a file that goes with a prefix."""
STAGING = re.compile(r"(?P<stem>.*)\.staging-[0-9a-f]{10}", re.DOTALL)

LEFTOVER = re.compile(
    r"(?P<stem>.*?)(?:\.staging-(?:[0-9a-f]{10}|lock)|_temp(?:_[0-9a-f]{32})?"
    r"|(?:\.index|\.data-[0-9]+-of-[0-9]+)?\.tempstate[0-9]+)",
    re.DOTALL,
)
"""What an unfinished save leaves, ours or TensorFlow's."""


def can_name_v1(name: str) -> bool:
    """Whether a lone V1 file of this name would be found as that, and take no other's place."""
    shard = V1_SHARD.fullmatch(name)
    is_whole = not shard or name.endswith("-00000-of-00001")
    return is_whole and name not in ("", STATE, *SAVED_MODELS) and not COMPANION.search(name)


def index(stem: str) -> str:
    """The name of a V2 index."""
    return f"{stem}.index"


def shard(stem: str, shard_id: int, count: int) -> str:
    """The name of a V2 data file."""
    return f"{stem}.data-{shard_id:05}-of-{count:05}"


def v1_shard(stem: str, shard_id: int, count: int) -> str:
    """The name of one of several V1 files."""
    return f"{stem}-{shard_id:05}-of-{count:05}"


def v1_pattern(stem: str, count: int) -> str:
    """What TensorFlow calls a set of V1 files."""
    return f"{stem}-?????-of-{count:05}"


def staging(stem: str, token: str) -> str:
    """The folder in which one save builds its files."""
    return f"{stem}.staging-{token}"


def lock(stem: str) -> str:
    """The file that writers to one prefix lock while they commit."""
    return f"{stem}.staging-lock"


def shards_among(names: list[str], stem: str) -> dict[str, int]:
    """The data files of one stem, each with the shard count in its name."""
    matches = (SHARD.fullmatch(name) for name in names if name.startswith(stem))
    return {match[0]: int(match["count"]) for match in matches if match and match["stem"] == stem}
