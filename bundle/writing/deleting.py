"""Removing a checkpoint, so that it is never there in part."""

from bundle.finding.training import TrainingFolder
from bundle.formats.location import Location
from bundle.reading.reader import Reader
from bundle.storage.staging import exclusive
from bundle.writing.commit import remove_v2


def delete(location: Location, opened: Reader, durable: bool) -> None:
    """Remove a checkpoint and its line in the state file, unless it was replaced once `opened`."""
    folder = location.folder
    with exclusive(folder, location.stem):
        if not opened.is_current():
            return
        if location.is_tensorflow:
            TrainingFolder(folder).forget([location], durable)
        if location.format == "v2":
            remove_v2(folder, location.stem, durable)
            return
        shards = (opened.shard(shard_id).name for shard_id in range(opened.num_shards))
        for name in dict.fromkeys((*location.files, *shards)):
            folder.remove(name)
