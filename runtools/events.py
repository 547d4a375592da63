"""Reading one curve from TensorBoard's files, many times faster than its own reader."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray


class EventFiles:
    """The event files of one folder. A record is a length, a checksum, an Event and a checksum."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("events.out.tfevents.*"))
        self.cut_off = False

    def events(self, file: Path, tag: str) -> Iterator[Event]:
        """The file's first and last event, and those between that may hold the tag."""
        data, wanted, position = file.read_bytes(), tag.encode(), 0
        try:
            while position < len(data):
                start = position + 12
                end = start + struct.unpack_from("<Q", data, position)[0]
                if end + 4 > len(data) or end == start:
                    raise DecodeError
                if position == 0 or end + 4 == len(data) or data.find(wanted, start, end) >= 0:
                    yield Event.FromString(data[start:end])
                position = end + 4
        except (struct.error, DecodeError):
            self.cut_off = True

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
        for event in self.events(self.files[0], "hyperparameters"):
            for value in event.summary.value:
                if value.tag.startswith("hyperparameters") and value.tensor.string_val:
                    rows = value.tensor.string_val[0].decode(errors="replace").splitlines()[2:]
                    return dict(row.strip("|").partition("|")[::2] for row in rows)
        return {}
