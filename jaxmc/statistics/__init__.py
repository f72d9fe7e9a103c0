"""From terms to a value and its error: mergeable summaries, and diagnostics of their tails."""
