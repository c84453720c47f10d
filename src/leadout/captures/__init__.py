"""What the target computed while decoding: the writer, the verifying assembler and the shards."""

from leadout.captures.assembly import assemble
from leadout.captures.rows import TapDtype
from leadout.captures.shards import CapturedSequence, ShardSet, open_shards
from leadout.captures.writer import CaptureWriter

__all__ = ["CaptureWriter", "CapturedSequence", "ShardSet", "TapDtype", "assemble", "open_shards"]
