"""`report.html`: one page, without scripts, that opens offline."""
