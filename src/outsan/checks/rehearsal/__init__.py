"""Running the real `train()`, shortened, through every stage that the whole run would reach."""
