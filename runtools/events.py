"""Reading one curve from TensorBoard's files, many times faster than its own reader."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.util.tensor_util import make_ndarray

from runtools.cli import need


def last_step(file: Path) -> int:
    """Of the last whole point in the file's tail, or 0. A length's checksum shows where one is."""
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - 8192, 0))
        data = stream.read()
    for start in range(len(data) - 16, -1, -1):
        length, checksum = struct.unpack_from("<QI", data, start)
        end = start + 12 + length
        if end + 4 <= len(data) and masked_crc32c(data[start : start + 8]) == checksum:
            with suppress(DecodeError):
                if (event := Event.FromString(data[start + 12 : end])).HasField("summary"):
                    return event.step
    return 0


class EventFiles:
    """The event files of one folder. A record is a length, a checksum, an Event and a checksum."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(x for x in folder.glob("events.out.tfevents.*") if x.stat().st_size)
        self.read: dict[Path, list[bytes]] = {}
        self.cut_off = self.damaged = False

    def records(self, file: Path) -> list[bytes]:
        """The intact Events of a file."""
        crc32c = need("google_crc32c", "plots").value  # TensorBoard's own takes 20 times as long
        data, position, intact = file.read_bytes(), 0, []
        while position + 12 <= len(data):
            end = position + 12 + struct.unpack_from("<Q", data, position)[0]
            if not position + 12 < end <= len(data) - 4:
                break
            record = data[position + 12 : end]
            crc = crc32c(record)
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
            if masked == struct.unpack_from("<I", data, end)[0]:
                intact.append(record)
            else:
                self.damaged = True
            position = end + 4
        self.cut_off |= position < len(data)
        return intact

    def events(self, file: Path, tag: str) -> Iterator[Event]:
        """The file's first and last event, and those between that may hold the tag."""
        if file not in self.read:
            self.read[file] = self.records(file)
        records, wanted = self.read[file], tag.encode()
        between = [record for record in records[1:-1] if wanted in record]
        for record in records[:1] + between + records[1:][-1:]:
            try:
                yield Event.FromString(record)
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
                        number = value.simple_value
                        if value.HasField("tensor"):
                            number = make_ndarray(value.tensor).item()
                        new.append((event.step, elapsed, number))
            if new and points:  # a program that went back to a checkpoint logged those steps again
                points = [point for point in points if point[0] < new[0][0]]
            points += new
        return np.array(points, float).reshape(-1, 3)

    def flags(self) -> dict[str, str]:
        """CleanRL's table of hyperparameters, if there is one."""
        if not self.files:
            return {}
        for event in self.events(self.files[0], "hyperparameters"):
            for value in event.summary.value:
                if value.tag.startswith("hyperparameters") and value.tensor.string_val:
                    rows = value.tensor.string_val[0].decode(errors="replace").splitlines()[2:]
                    return dict(row.strip("|").partition("|")[::2] for row in rows)
        return {}
