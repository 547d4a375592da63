"""Reading one curve from TensorBoard's files, many times faster than its own reader."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray

LONGEST_CHECKED = 10_000  # bytes. Longer records hold images and the like, which are never used


@cache
def crc_table() -> np.ndarray:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    return table


def are_intact(data: bytes, spans: np.ndarray) -> np.ndarray:
    """Whether each record matches the masked CRC-32C after it. Those of one length go together."""
    raw, table = np.frombuffer(data, np.uint8), crc_table()
    lengths, intact = spans[:, 1] - spans[:, 0], np.ones(len(spans), bool)
    for length in np.unique(lengths[lengths <= LONGEST_CHECKED]):
        alike = lengths == length
        records = np.lib.stride_tricks.sliding_window_view(raw, length + 4)[spans[alike, 0]]
        crc = np.full(len(records), 0xFFFFFFFF, np.uint32)
        for column in records[:, :-4].T.copy():
            crc = table.take(crc.astype(np.uint8) ^ column) ^ (crc >> 8)
        masked = (~crc >> 15 | ~crc << 17) + np.uint32(0xA282EAD8)
        intact[alike] = masked == records[:, -4:].copy().view("<u4")[:, 0]
    return intact


def last_step(file: Path) -> int:
    """Of the last whole point in the file's tail, or 0. A length's checksum shows where one is."""
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - 8192, 0))
        data = stream.read()
    for start in range(len(data) - 16, -1, -1):
        if data[start + 1 : start + 8].count(0) >= 6 and data[start]:
            end = start + 12 + struct.unpack_from("<Q", data, start)[0]
            if end + 4 <= len(data) and are_intact(data, np.array([[start, start + 8]]))[0]:
                with suppress(DecodeError):
                    if (event := Event.FromString(data[start + 12 : end])).HasField("summary"):
                        return event.step
    return 0


class EventFiles:
    """The event files of one folder. A record is a length, a checksum, an Event and a checksum."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(x for x in folder.glob("events.out.tfevents.*") if x.stat().st_size)
        self.cut_off = self.damaged = False

    def spans(self, data: bytes) -> list[list[int]]:
        """Where each intact Event starts and ends."""
        edges, position, read = list[int](), 0, struct.Struct("<Q").unpack_from
        while position + 12 <= len(data):
            end = position + 12 + read(data, position)[0]
            if not position + 12 < end <= len(data) - 4:
                break
            edges += position + 12, end
            position = end + 4
        spans = np.array(edges, np.int64).reshape(-1, 2)
        intact = are_intact(data, spans)
        self.cut_off |= position < len(data)
        self.damaged |= not intact.all()
        return spans[intact].tolist()

    def events(self, file: Path, tag: str) -> Iterator[Event]:
        """The file's first and last event, and those between that may hold the tag."""
        data, wanted = file.read_bytes(), tag.encode()
        spans = self.spans(data)
        for start, end in spans:
            if start == spans[0][0] or end == spans[-1][1] or data.find(wanted, start, end) >= 0:
                try:
                    yield Event.FromString(data[start:end])
                except DecodeError:
                    self.damaged = True

    def curve(self, tag: str) -> np.ndarray:
        """Rows of step, seconds and value. The time between two files does not count."""
        points, elapsed = list[tuple[int, float, float]](), 0.0
        for file in self.files:
            origin, new = None, []
            for event in self.events(file, tag):
                origin = event.wall_time - elapsed if origin is None else origin
                elapsed = event.wall_time - origin
                for value in event.summary.value:
                    if value.tag == tag:
                        is_tensor = value.HasField("tensor")
                        number = (
                            make_ndarray(value.tensor).item() if is_tensor else value.simple_value
                        )
                        new.append((event.step, elapsed, number))
            if new and points:  # a program that went back to a checkpoint logged those steps again
                points = [point for point in points if point[0] < new[0][0]]
            points += new
        return np.array(points, float).reshape(-1, 3)

    def flags(self) -> dict[str, str]:
        """CleanRL's table of hyperparameters, if there is one."""
        for event in self.events(self.files[0], "hyperparameters") if self.files else []:
            for value in event.summary.value:
                if value.tag.startswith("hyperparameters") and value.tensor.string_val:
                    rows = value.tensor.string_val[0].decode(errors="replace").splitlines()[2:]
                    return dict(row.strip("|").partition("|")[::2] for row in rows)
        return {}
