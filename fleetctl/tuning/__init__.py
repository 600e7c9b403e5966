"""`tune`: trying counts of workers on real hosts. The search itself is in `plan/search.py`."""
