"""Bytes as the content of a Flower message."""

from flwr.app import ConfigRecord, RecordDict

# Flower moves each record in a request of its own, so this bounds the size of a request.
PART_BYTES = 4 * 2**20


def to_content(payload: bytes) -> RecordDict:
    starts = range(0, len(payload), PART_BYTES)
    parts = (ConfigRecord({"bytes": payload[start : start + PART_BYTES]}) for start in starts)
    return RecordDict({str(number): part for number, part in enumerate(parts)})


def from_content(content: RecordDict) -> bytes:
    """The bytes that `to_content` packed. Content of any other shape gives none, which no reader accepts."""
    records = content.config_records
    parts = [records.get(str(number), ConfigRecord()).get("bytes") for number in range(len(content))]
    return b"".join(part for part in parts if isinstance(part, bytes))
