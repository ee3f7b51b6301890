"""The `[dicom]` table of a config."""

from medcss.io.channel_names import ChannelName
from medcss.records import Record


class DicomSettings(Record):
    channels: tuple[ChannelName, ...] = ()
    """The series that a new step takes as channels. If empty: those of the site's steps, or else of the export."""
    keep_empty_frames: bool = False
    """Whether a SEG has a frame for every slice and segment, as some viewers need."""
