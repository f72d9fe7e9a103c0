"""From draws to an estimate with an error bar."""
