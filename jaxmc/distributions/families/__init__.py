"""The named distributions."""
