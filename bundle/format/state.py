"""The `checkpoint` state file, in which a training folder names its checkpoints."""

from bundle.errors import CorruptError
from bundle.pb.checkpoint_pb2 import CheckpointState

MAX_SIZE = 64 << 20
"""A file of this name that is larger is something else."""


def encode(state: CheckpointState) -> bytes:
    """Protobuf's text format."""
    from google.protobuf import text_format

    return text_format.MessageToString(state, as_utf8=True).encode()


def decode(data: bytes) -> CheckpointState:
    """The state in a file, which may name no checkpoint."""
    from google.protobuf import text_format

    try:
        text = data.decode("utf-8-sig")
        return text_format.Merge(text, CheckpointState(), allow_unknown_field=True)
    except UnicodeError:
        raise CorruptError("the state file is not UTF-8 text", kind="bad-state") from None
    except (text_format.ParseError, RecursionError) as error:
        where = str(error)[:200]
        raise CorruptError(f"the state file does not parse ({where})", kind="bad-state") from None
