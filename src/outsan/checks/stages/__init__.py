"""Stages run the trainer and record plain facts. They judge nothing."""
