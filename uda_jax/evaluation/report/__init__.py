"""Writes `report.html`, a single page that has no scripts and opens offline."""
