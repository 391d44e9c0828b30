"""`predict`, and the predictions by example that it returns and stores."""
