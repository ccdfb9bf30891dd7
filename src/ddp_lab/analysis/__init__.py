"""Reads run folders for people: summaries, comparisons and data frames. It never imports torch."""
