"""Prefix reuse: of any tokens, only those that no earlier request had are computed."""

from expertstream.runtime.prefixes.disk import DiskPrefixes, root_key
from expertstream.runtime.prefixes.files import Folder
from expertstream.runtime.prefixes.reuse import Prefixes
from expertstream.runtime.prefixes.snapshots import snapshot_bytes

__all__ = ["DiskPrefixes", "Folder", "Prefixes", "root_key", "snapshot_bytes"]
