"""Global tractography. The entry point is `connect`."""

from bayesimg.analyses.connect.pipeline import Connection, ConnectSettings, connect
from bayesimg.analyses.track.field import FibreField

__all__ = ["ConnectSettings", "Connection", "FibreField", "connect"]
