"""Facts in, a report out: the verdict, the findings and the formats."""
