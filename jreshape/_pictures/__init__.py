"""Drawings of plans. They import only `_core`, so that `Plan` can import them."""
