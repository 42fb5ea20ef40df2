"""Checks any type's DLPack exchange table, by calling its raw slots in child processes."""

from ._report import Finding, Report
from ._runner import TargetError, check

__all__ = ["Finding", "Report", "TargetError", "check"]
