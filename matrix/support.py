"""The page docs/support.md, made from the results of real runs."""
