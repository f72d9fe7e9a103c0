"""From uniform points to draws."""
