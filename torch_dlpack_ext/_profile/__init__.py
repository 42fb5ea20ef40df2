"""Timing a program's operators, and the report."""
