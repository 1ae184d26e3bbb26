"""Writing values into V2 shards, and the index that lists them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bundle.dtypes import STRING, DataType
from bundle.format import boxes, records, strings, v2, variants
from bundle.format.boxes import Box, Shape
from bundle.format.checksum import crc32c, mask
from bundle.format.stream import Stream
from bundle.format.table import TableWriter
from bundle.format.v2 import Place
from bundle.storage.base import Folder, Sink
from bundle.work import Meter
from bundle.writing.contents import Contents

# From this size on, preallocating and a second thread gain more than they cost.
_LARGE = 256 << 10
_STEP = 32 << 20


class Shards:
    """Data files that are filled one after the other, named `stem` and a number."""

    def __init__(
        self,
        folder: Folder,
        stem: str,
        *,
        durable: bool,
        max_size: int | None = None,
        alignment: int = 1,
        threads: int = 1,
    ) -> None:
        self._folder, self._stem, self._durable = folder, stem, durable
        self._max_size, self._alignment = max_size, alignment
        self._helper = ThreadPoolExecutor(1) if threads > 1 else None
        self._sink: Sink | None = None
        self._position = 0
        self.names: list[str] = []

    def _sink_for(self, size: int) -> Sink:
        """The shard that is to take this many bytes, at an aligned position."""
        padding = -self._position % self._alignment
        if self._max_size and self._position and self._position + padding + size > self._max_size:
            self._end_shard()
        if self._sink is None:
            self.names.append(f"{self._stem}-{len(self.names)}")
            self._sink = self._folder.create(self.names[-1])
        elif padding:
            self._write(bytes(padding))
        return self._sink

    def _write(self, data: bytes | memoryview) -> None:
        assert self._sink
        self._sink.write(data)
        self._position += len(data)

    def add(self, stream: Stream, meter: Meter) -> Place:
        """Write one piece."""
        type, _, size, chunks = stream
        sink = self._sink
        if sink is None or self._max_size or self._alignment > 1:
            sink = self._sink_for(size if type.width or not self._max_size else _measure(stream))
        shard_id, offset = len(self.names) - 1, self._position
        if not type.width:
            crc = _encode_opaque(stream, self._write)
            meter.advance(size)
            return shard_id, offset, self._position - offset, crc
        crc = 0
        for chunk in chunks():
            self._position += (length := chunk.nbytes)
            if length >= _LARGE:
                crc = self._write_large(sink, chunk.view(np.uint8).data, crc, meter)
                continue
            data = chunk.tobytes()  # Quicker than asking for a view.
            crc = crc32c(data, crc)
            sink.write(data)
            meter.advance(length)
        return shard_id, offset, self._position - offset, mask(crc)

    def _write_large(self, sink: Sink, data: memoryview, crc: int, meter: Meter) -> int:
        sink.reserve(len(data))
        for start in range(0, len(data), _STEP):
            part = data[start : start + _STEP]
            beside = self._helper and self._helper.submit(crc32c, part, crc)
            sink.write(part)
            crc = beside.result() if beside else crc32c(part, crc)
            meter.advance(len(part))
        return crc

    def _end_shard(self) -> None:
        if self._sink:
            self._sink.finish(self._durable)
        self._sink, self._position = None, 0

    def finish(self) -> list[str]:
        """Complete the last shard, and give the names of all."""
        self._end_shard()
        return self.names

    def close(self) -> None:
        """Abandon a shard that is unfinished."""
        if self._helper:
            self._helper.shutdown()
        if self._sink:
            self._sink.abandon()


def _encode_opaque(stream: Stream, write: Callable[[bytes], object]) -> int:
    if stream.type is STRING:
        return strings.encode(stream.chunks, write)
    return variants.encode((item for chunk in stream.chunks() for item in chunk), write)


def _measure(stream: Stream) -> int:
    sizes: list[int] = []
    _encode_opaque(stream, lambda data: sizes.append(len(data)))
    return sum(sizes)


class Index(Contents[bytes]):
    """The entries of a new V2 checkpoint."""

    def put(
        self, key: bytes, type: DataType, shape: Shape, extent: Box | None, place: Place
    ) -> None:
        """Add a whole tensor, or the slice at `extent` of a tensor of this shape."""
        own_shape = shape if extent is None else boxes.shape_of(extent)
        self.add(key, type, shape, extent, v2.encode_entry(type, own_shape, place))

    def write(self, sink: Sink, num_shards: int) -> None:
        """Write the index file."""
        others = {records.slice_key(key, extent): entry for key, extent, entry in self.slices()}
        for key, tensor in self.sliced.items():
            others[key] = v2.encode_sliced_entry(tensor.type, tensor.shape, list(tensor.slices))
        table = TableWriter(sink.write)
        table.add([(b"", v2.Header(num_shards).encode())])
        table.add(
            (key, self.whole.get(key) or others[key]) for key in sorted([*self.whole, *others])
        )
        table.finish()
