"""A folder per topic. Each holds its measurements, the `facts` that they record, and its `rules`."""
